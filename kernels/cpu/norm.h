// RMSNorm and LayerNorm of `rows` rows of `width` elements, and the sums that go with them.
#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace tessera::kernels {

template <typename T>
struct NormRows {
  const T* x;
  const T* weight;
  int64_t rows;
  int64_t width;
  // [rows, 2]: each row's mean and 1 / sqrt(variance + epsilon). RMSNorm takes the mean to be 0.
  float* statistics;
  // True for LayerNorm, false for RMSNorm.
  bool centers;
};

// Writes `y` and `in.statistics`. Only a LayerNorm reads `bias`.
template <typename T>
void Norm(const NormRows<T>& in, const T* bias, float epsilon, T* y);

// Writes `dx`, plus `residual` unless that is null. Adds the weight's gradient to the first `width`
// elements of `sums`, and for a LayerNorm the bias's gradient to the next `width`.
template <typename T>
void NormBackward(const NormRows<T>& in, const T* dy, const T* residual, T* dx, float* sums);

template <typename T>
void Add(const T* a, const T* b, int64_t count, T* sum);

// Adds each row of `x`, which has a column stride of 1, to `sums`.
template <typename T>
void AddRows(const Matrix& x, float* sums);

}  // namespace tessera::kernels
