// The fast form of CausalAttention and LineAttention on a CPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::ops {

// How the logits are scaled, masked and biased. Each tensor may be undefined.
struct AttentionLogits {
  double scale = 1;
  bool is_causal = false;
  at::Tensor reach;     // As for AttentionMask.
  at::Tensor key_bias;  // These two as for LineAttention.
  at::Tensor bias;
  at::Tensor sinks;      // As for CausalAttention, but they get no gradient here.
  at::Tensor logsumexp;  // Output: float32 [batch, heads, length]. It requires lines == 1.
};

// Takes and returns [batch, lines, length, heads, head_dim]. Without a bias, `key` and `value` may
// have fewer heads.
at::Tensor KernelAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const AttentionLogits& logits);

}  // namespace tessera::ops
