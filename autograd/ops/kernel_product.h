// What the plain and the batched product share on their way to the kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/ops/simulation.h"
#include "kernels/matrix.h"

namespace tessera::ops {

// The multiply-adds that a thread is worth.
inline constexpr int64_t kProductGrain = 1 << 20;

// An alias or copy outside autograd, whose rows or columns are adjacent.
at::Tensor WithUnitStride(const at::Tensor& x);

// Of the product whose left factor is `factor`.
Cost CostOf(const at::Tensor& factor, const at::Tensor& product);

// kernels::Gemm, on as many threads as it is worth.
void GemmOnThreads(const kernels::Matrix& a, const kernels::Matrix& b,
                   const kernels::Matrix& addend, const kernels::Matrix& c);

}  // namespace tessera::ops
