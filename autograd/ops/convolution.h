// The short causal convolution of linear attention. The rules of ops.h apply.
#pragma once

#include <ATen/core/Tensor.h>

#include "autograd/ops/forms.h"

namespace tessera::ops {

// Convolves each channel of `x` [batch, sequence, channels] with its row of `weight`
// [channels, taps], whose last tap is for the token itself, and applies SiLU. `positions`
// [batch, sequence] is optional: a token then sees only that many tokens before it.
at::Tensor CausalConvolution(const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& positions, Kernels kernels);

}  // namespace tessera::ops
