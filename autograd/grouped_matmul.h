// The linear layers of many experts, as one differentiable operation on one tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "autograd/matmul_options.h"

namespace tessera {

// Multiplies the next rows[i] rows of `x` [rows, in] by weights[i] [out, in], transposed, and
// returns [rows, out]. A weight with no rows to multiply may be empty, and gets a zero gradient. In
// fp8 each weight has its own scale, and all of `x` shares one.
at::Tensor GroupedMatmul(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                         const std::vector<int64_t>& rows, int64_t out,
                         const MatmulOptions& options = {});

}  // namespace tessera
