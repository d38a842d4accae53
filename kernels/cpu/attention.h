// Attention for one KV head and the query heads that share it. Each matrix is [length, head_dim],
// with a column stride of 1. If there is no bias and nothing is causal, the queries may have
// another length than the keys. The logits of only a few queries are in memory at a time, and
// backward recomputes them.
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

// How the logits are scaled, masked and biased. Any pointer may be null.
struct Logits {
  float scale = 1;
  bool is_causal = false;
  // If above 0 and not causal, the last query sees only this many last keys, and each before it one
  // more.
  int64_t window = 0;
  const int64_t* reach = nullptr;   // [length]. How many earlier tokens a causal query attends to.
  const float* key_bias = nullptr;  // [length]
  const float* bias = nullptr;      // [length, length]
  const float* sinks = nullptr;     // [query heads]. One more logit of each softmax, with no value.
  // For the backward of a block of a larger attention, each [query heads, length]: the log-sum-exp
  // over all keys, and the dot product of the whole output with its gradient.
  const float* whole_logsumexp = nullptr;
  const float* whole_dots = nullptr;
};

// Writes one output for each query head. Also writes `logsumexp` [query heads, length], unless it
// is null.
void Attention(const Heads& heads, const Logits& logits, const std::vector<Matrix>& outputs,
               float* logsumexp);

// Overwrites `gradients`, and adds to `dbias` [length, length] unless that is null.
void AttentionBackward(const Heads& heads, const Logits& logits,
                       const std::vector<Matrix>& doutputs, const Heads& gradients, float* dbias);

}  // namespace tessera::kernels
