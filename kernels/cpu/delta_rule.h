// The gated delta rule for one key head and the value heads that share it. kernels/delta_rule.h has
// the formulas. A chunk's matrices stay in the cache from its first matmul to its last, and the
// value heads share the products of queries and keys.
#pragma once

#include "kernels/matrix.h"

namespace tessera::kernels {

// The rows are tokens, and the column stride is 1.
struct DeltaHeads {
  Matrix query;  // [length, key_dim], as `key` is. Neither is normalized yet.
  Matrix key;
  Matrix values;      // [length, heads * value_dim]
  Matrix log_decays;  // Float32 [length, heads], as `betas` is.
  Matrix betas;
};

// Writes `output`, which is shaped like the values, and advances `state`
// [heads, key_dim, value_dim]. Unless `chunk_states` [chunks, heads, key_dim, value_dim] is null,
// it gets the state before each chunk.
void DeltaRule(const DeltaHeads& in, const Matrix& output, float* state, float* chunk_states);

// Overwrites `gradients`, and turns `dstate` from the last state's gradient into the first's.
void DeltaRuleBackward(const DeltaHeads& in, const float* chunk_states, const Matrix& doutput,
                       const DeltaHeads& gradients, float* dstate);

}  // namespace tessera::kernels
