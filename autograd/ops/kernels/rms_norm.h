// RMSNorm of `rows` rows of `width` elements.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// Also writes each row's scale, 1 / sqrt(mean square + epsilon).
template <typename T>
void RmsNorm(const T* x, const T* weight, float epsilon, int64_t rows, int64_t width, T* y,
             float* scales);

// Adds to `dweight`.
template <typename T>
void RmsNormBackward(const T* dy, const T* x, const T* weight, const float* scales, int64_t rows,
                     int64_t width, T* dx, float* dweight);

}  // namespace tessera::kernels
