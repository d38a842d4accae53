// RMSNorm and LayerNorm of `rows` rows of `width` elements.
#pragma once

#include <cstdint>

namespace tessera::kernels {

template <typename T>
struct NormRows {
  const T* x;
  const T* weight;
  int64_t rows;
  int64_t width;
  // For each row, its mean and 1 / sqrt(variance + epsilon). RMSNorm takes the mean to be 0.
  float* statistics;
  bool centers;
};

// Also writes the statistics. A LayerNorm has a `bias`.
template <typename T>
void Norm(const NormRows<T>& in, const T* bias, float epsilon, T* y);

// `dx` includes `residual` unless that is null. Adds the weight's gradient to `sums`, and a
// LayerNorm's bias's behind it.
template <typename T>
void NormBackward(const NormRows<T>& in, const T* dy, const T* residual, T* dx, float* sums);

template <typename T>
void Add(const T* a, const T* b, int64_t count, T* sum);

}  // namespace tessera::kernels
