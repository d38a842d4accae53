// Helpers with which a backward accumulates a parameter's gradient straight into its float32 buffer
// (see GradientSink), with no rounding and no extra pass. They are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"

namespace tessera::ops {

// Writes a result to the contiguous `target`: adds to it if `adds`, and otherwise overwrites it.
using Fill = std::function<void(const at::Tensor& target, bool adds)>;

// Computes the gradients of consecutive inputs of `in`, starting at `first`, which `fill` produces
// as one tensor. Input `first + i` takes rows[i] entries of its dim 0, and the other dims are
// `row_shape`. `fill` writes straight to the inputs' gradient buffers if possible, and otherwise to
// a temporary with `options`; its target is never narrower than the dtype of `options`. Returns the
// gradients that the backward should return for these inputs.
Tensors FillGradients(const Backward& in, size_t first, at::IntArrayRef rows,
                      at::IntArrayRef row_shape, const at::TensorOptions& options,
                      const Fill& fill);

// Sets `target` [columns] to the sum of the rows of `x`, or with `adds` adds that sum to it.
void SumRows(const at::Tensor& x, const at::Tensor& target, bool adds, Kernels kernels);

// Sets `target` to `x`, or with `adds` adds `x` to it. `x` is first multiplied by the float32
// scalar `factor`, if that is defined.
void Accumulate(const at::Tensor& x, const at::Tensor& factor, const at::Tensor& target, bool adds,
                Kernels kernels);

}  // namespace tessera::ops
