// The matrix product behind every layer. These parts of it are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {

// Products of two matrices each, which are to be summed.
using Terms = std::vector<std::pair<at::Tensor, at::Tensor>>;

// Whether our CPU kernel multiplies tensors like `x`. It works in float32.
bool MultipliesByKernel(const at::Tensor& x, Kernels kernels);

// Sets the contiguous matrix `target`, of any floating dtype, to the sum of the terms and `addend`.
// That is undefined, or the target itself, or a bias of [columns]. The fast forms round no
// term on its way into a float32 target.
void Multiply(const at::Tensor& target, const Terms& terms, Kernels kernels,
              const at::Tensor& addend = {});

// What a backward is to return for an input whose gradient is `a` times `b`.
at::Tensor GradientOf(const Backward& in, size_t input, const at::Tensor& a, const at::Tensor& b,
                      Kernels kernels);

}  // namespace tessera::ops
