// Attention of one KV head and the query heads that it serves. Each matrix is [length, head_dim],
// with adjacent columns. Only the logits of a few queries are held at a time, and backward computes
// them anew.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/matrix.h"

namespace tessera::kernels {

struct Heads {
  std::vector<Matrix> queries;
  Matrix key;
  Matrix value;
};

// Any pointer may be null.
struct Logits {
  float scale = 1;
  bool is_causal = false;
  const int64_t* reach = nullptr;   // [length]. How many tokens before itself a causal query sees.
  const float* key_bias = nullptr;  // [length]
  const float* bias = nullptr;      // [length, length]
};

// `logsumexp` is [query heads, length], or null.
void Attention(const Heads& heads, const Logits& logits, const std::vector<Matrix>& outputs,
               float* logsumexp);

// Sets `gradients`, and adds to `dbias` unless that is null.
void AttentionBackward(const Heads& heads, const Logits& logits,
                       const std::vector<Matrix>& doutputs, const Heads& gradients, float* dbias);

}  // namespace tessera::kernels
