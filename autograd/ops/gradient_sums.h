// How a backward gets a parameter's gradient into its float32 sum with no rounding and no extra
// pass on the way. These are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"

namespace tessera::ops {

// Sets a contiguous tensor, or adds to it.
using Fill = std::function<void(const at::Tensor& target, bool adds)>;

// For consecutive inputs of `in` from `first` on, whose gradients `fill` computes as one tensor:
// they have so many `rows` each of its dim 0, and the rest of its shape is `row_shape`. It fills
// their places if it can, and otherwise a tensor with `options`, which no target is narrower than.
// The result is what the backward is to return for those inputs.
Tensors FillGradients(const Backward& in, size_t first, at::IntArrayRef rows,
                      at::IntArrayRef row_shape, const at::TensorOptions& options,
                      const Fill& fill);

// Sets `target` [columns] to the sum of the rows of `x`, or adds that.
void SumRows(const at::Tensor& x, const at::Tensor& target, bool adds, Kernels kernels);

// Sets `target` to `x`, times the float32 scalar `factor` if that is defined, or adds that.
void Accumulate(const at::Tensor& x, const at::Tensor& factor, const at::Tensor& target, bool adds,
                Kernels kernels);

}  // namespace tessera::ops
