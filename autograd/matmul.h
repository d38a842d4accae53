// Async tensor parallelism: a linear layer's matmul, fused with the collective before or after it
// so that communication overlaps compute. Backward overlaps too, and it works on every backend.
//
//   // x is [batch, sequence / tp, dim], and so is y.
//   hidden = GatherMatmul(x, {up}, /*dim=*/1, length, group)[0].relu();
//   y = MatmulReduceScatter(hidden, down, /*dim=*/1, group);
//
// A weight is [out, in], and `x` is [..., in]. `dim` may be any dim but the last, and its size need
// not be a multiple of the group's. The rules of autograd/collectives.h apply.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "autograd/matmul_options.h"
#include "parallel/group.h"

namespace tessera {

// GatherPartial(x, dim, size, group) times each of the weights, transposed.
std::vector<at::Tensor> GatherMatmul(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                     int64_t dim, int64_t size, const Group& group,
                                     const MatmulOptions& options = {});

// ReduceScatter of `x` times the weight, transposed.
at::Tensor MatmulReduceScatter(const at::Tensor& x, const at::Tensor& weight, int64_t dim,
                               const Group& group, const MatmulOptions& options = {});

// The matmuls without a gather. In fp8, `x` is quantized once for all weights.
std::vector<at::Tensor> Matmul(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                               const MatmulOptions& options = {});

}  // namespace tessera
