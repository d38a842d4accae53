// The fast form of CausalAttention and LineAttention on a CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/differentiable.h"

namespace tessera::ops {

// How the logits are scaled, masked and biased. Each tensor may be undefined.
struct AttentionLogits {
  double scale = 1;
  bool is_causal = false;
  int64_t window = 0;   // As in BlockMask.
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

// The gradients of a query, key and value that are a block of a larger attention. Here
// `logits.logsumexp` is an input: like `dots`, the dot product of each output and its gradient, it
// is over all of a query's keys.
Tensors KernelAttentionBackward(const Tensors& qkv, const AttentionLogits& logits,
                                const at::Tensor& dy, const at::Tensor& dots);

}  // namespace tessera::ops
