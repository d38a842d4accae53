// Rotary position embedding of one token.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// Each of the `heads` has 2 * `half` features. `cos` and `sin` have `half`. `direction` is 1 or -1.
template <typename T>
void Rope(const T* x, const float* cos, const float* sin, float direction, int64_t heads,
          int64_t half, T* y);

}  // namespace tessera::kernels
