// The matrix product behind every layer. These parts of it are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/launch.h"
#include "autograd/ops/ops.h"
#include "kernels/matrix.h"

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

// The multiply-adds that a thread is worth.
inline constexpr int64_t kMatmulGrain = 1 << 20;

// An alias or copy outside autograd, whose rows or columns are adjacent.
at::Tensor WithUnitStride(const at::Tensor& x);

// Of the product whose left factor is `factor`.
Cost CostOf(const at::Tensor& factor, const at::Tensor& product);

// kernels::Gemm, on as many threads as it is worth.
void GemmOnThreads(const kernels::Matrix& a, const kernels::Matrix& b,
                   const kernels::Matrix& addend, const kernels::Matrix& c);

}  // namespace tessera::ops
