// The gated delta rule, which is the linear attention of a Gated DeltaNet. Each value head has a
// state S [key_dim, value_dim]. For each token, with the query and the key scaled to length 1:
//
//   S = exp(log_decay) S;   S += k (beta (v - S^T k))^T;   output = S^T q / sqrt(key_dim)
//
// The reference is that recurrence. The fast forms work on chunks of tokens, as in
// kernels/delta_rule.h, and keep one state of each chunk for backward. The rules of ops.h apply.
#pragma once

#include <ATen/core/Tensor.h>

#include "autograd/ops/forms.h"

namespace tessera::ops {

// The last three are in float32, or in float64 if the first three are.
struct DeltaRuleInputs {
  at::Tensor query;  // [batch, sequence, key heads, key_dim], as `key` is.
  at::Tensor key;
  at::Tensor value;  // [batch, sequence, heads, value_dim]. Consecutive heads share a key head.
  // [batch, sequence, heads], at most 0. With -infinity a token starts afresh, as a document does.
  at::Tensor log_decay;
  at::Tensor beta;  // [batch, sequence, heads], from 0 to 1.
  at::Tensor
      state;  // [batch, heads, key_dim, value_dim] before the first token, or undefined for 0.
};

// Both have gradients.
struct DeltaRuleResult {
  at::Tensor output;  // Like the values.
  at::Tensor state;   // After the last token.
};

DeltaRuleResult GatedDeltaRule(const DeltaRuleInputs& inputs, Kernels kernels);

}  // namespace tessera::ops
