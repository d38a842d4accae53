// The forms of attention that only a GPU has.
#pragma once

#include <ATen/core/Tensor.h>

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
  at::Tensor sinks;  // The fast forms treat them as constants.
};

// Causal attention by cuDNN, FlashAttention-2 or libtorch's memory-efficient backend, as `form`
// says. The head width must be a multiple of 8.
AttentionResult GpuAttention(Form form, const AttentionArguments& in);

// LineAttention (see ops.h) by our CUDA kernel.
at::Tensor GpuLineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& key_bias, const at::Tensor& bias);

// Converts between our [batch, sequence, heads, width] and libtorch's
// [batch, heads, sequence, width].
inline at::Tensor SwapHeadsAndSequence(const at::Tensor& x) { return x.transpose(1, 2); }

}  // namespace tessera::ops
