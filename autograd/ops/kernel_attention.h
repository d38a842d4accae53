// The fast form of both kinds of attention on a CPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::ops {

// Each tensor may be undefined.
struct AttentionLogits {
  double scale = 1;
  bool is_causal = false;
  at::Tensor reach;     // As for AttentionMask.
  at::Tensor key_bias;  // These two as for LineAttention.
  at::Tensor bias;
  at::Tensor logsumexp;  // Float32 [batch, heads, length], to be filled. There must be one line.
};

// Takes and gives [batch, lines, length, heads, head_dim]. Without a bias, `key` and `value` may
// have fewer heads.
at::Tensor KernelAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const AttentionLogits& logits);

}  // namespace tessera::ops
