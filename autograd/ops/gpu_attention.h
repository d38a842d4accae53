// The forms of attention that only a GPU has, and what all forms share.
#pragma once

#include <ATen/core/Tensor.h>

#include "autograd/ops/block_attention.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {

// The arguments of CausalAttention, after padding queries, keys and values to one head width.
struct AttentionArguments {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  const Visibility& visibility;
  double scale;
  bool wants_logsumexp;
  at::Tensor sinks;       // The fast forms treat them as constants.
  bool is_causal = true;  // If false, `visibility` has at most a window, as in BlockMask.
};

// Pads the heads of `x` [batch, sequence, heads, head_dim] with zeros to `width`.
at::Tensor PaddedTo(const at::Tensor& x, int64_t width);

// The form for causal attention with heads of `width`.
Form AttentionForm(const at::Tensor& query, int64_t width, const Visibility& visibility,
                   Kernels kernels);

// Causal attention by cuDNN, FlashAttention-2 or libtorch's memory-efficient backend, as `form`
// says. The head width must be a multiple of 8.
AttentionResult GpuAttention(Form form, const AttentionArguments& in);
BlockAttention GpuAttentionBlock(Form form, const Tensors& qkv, const BlockMask& mask,
                                 double scale);

// LineAttention (see ops.h) by our CUDA kernel.
at::Tensor GpuLineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& key_bias, const at::Tensor& bias);

// Converts between our [batch, sequence, heads, width] and libtorch's
// [batch, heads, sequence, width].
inline at::Tensor SwapHeadsAndSequence(const at::Tensor& x) { return x.transpose(1, 2); }

}  // namespace tessera::ops
