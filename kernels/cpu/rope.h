// Rotary position embedding of one token's heads, alone or fused with an RMSNorm before it.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// For i below `half`, feature i of each head is rotated with feature i + half. The other features
// pass through.
template <typename T>
struct RotatedHeads {
  const T* x;        // [heads, head_dim], as the results are.
  const float* cos;  // [half], as `sin` is.
  const float* sin;
  int64_t heads;
  int64_t head_dim;  // Even.
  int64_t half;
};

// `direction` is 1, or -1 for the inverse rotation.
template <typename T>
void Rope(const RotatedHeads<T>& in, float direction, T* y);

// A norm over one head is one call each way. A norm that spans several heads takes two: the first,
// with a null result, only writes each head's sum, and the second is given the statistic.
template <typename T>
struct NormedHeads {
  RotatedHeads<T> rope;
  const T* weight;
  bool spans_heads;  // If so, `weight` is [heads, head_dim], and otherwise [head_dim].
  float epsilon;
  float* scales;  // [heads]: 1 / sqrt(mean square + epsilon), or first the sums of squares.
};

template <typename T>
void NormRope(const NormedHeads<T>& in, T* y);

// Adds to `dweight`, which is shaped like the weight. With `spans_heads`, `dots` [heads] first
// receives the sums of x times the gradient of the normalized x, and then supplies their mean.
template <typename T>
void NormRopeBackward(const NormedHeads<T>& in, const T* dy, float* dots, T* dx, float* dweight);

}  // namespace tessera::kernels
