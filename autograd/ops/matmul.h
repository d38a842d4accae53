// The matmul behind every layer, and its helpers. Nothing here is recorded by autograd.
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

// Pairs of matrices whose matmuls are to be summed.
using Terms = std::vector<std::pair<at::Tensor, at::Tensor>>;

// Whether matmuls of tensors like `x` use our CPU kernel, which sums in float32.
bool MultipliesByKernel(const at::Tensor& x, Kernels kernels);

// Whether this processor multiplies bfloat16 faster than float32.
bool CpuHasBFloat16Matmul();

// Sets the matrix `target`, of any floating dtype and with contiguous rows, to the sum of the terms
// and `addend`. `addend` is undefined, or `target` itself, or a bias [columns]. With a float32
// target, the fast forms never round a term to the operands' dtype.
void Multiply(const at::Tensor& target, const Terms& terms, Kernels kernels,
              const at::Tensor& addend = {});

// Computes `a` times `b` as the gradient of an input, straight into its gradient buffer if it has
// one. Returns what the backward should return for that input.
at::Tensor GradientOf(const Backward& in, size_t input, const at::Tensor& a, const at::Tensor& b,
                      Kernels kernels);

// The same for consecutive inputs, of which input `first + i` takes rows[i] rows of the product.
Tensors GradientsOf(const Backward& in, size_t first, const std::vector<int64_t>& rows,
                    const at::Tensor& a, const at::Tensor& b, Kernels kernels);

// The minimum number of multiply-adds that justifies another thread.
inline constexpr int64_t kMatmulGrain = 1 << 20;

// A detached alias or copy of `x` in which one of the last two dims has stride 1.
at::Tensor WithUnitStride(const at::Tensor& x);

// The cost of the matmul with left operand `factor` and result `product`.
Cost CostOf(const at::Tensor& factor, const at::Tensor& product);

// kernels::Gemm, on as many threads as its size justifies.
void GemmOnThreads(const kernels::Matrix& a, const kernels::Matrix& b,
                   const kernels::Matrix& addend, const kernels::Matrix& c);

}  // namespace tessera::ops
