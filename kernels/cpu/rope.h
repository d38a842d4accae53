// Rotary position embedding of one token.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// `x` and `y` are [heads, 2 * half], and `cos` and `sin` are [half]. Feature i is paired with
// feature i + half. `direction` is 1, or -1 for the inverse rotation.
template <typename T>
void Rope(const T* x, const float* cos, const float* sin, float direction, int64_t heads,
          int64_t half, T* y);

}  // namespace tessera::kernels
