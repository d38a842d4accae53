// silu(gate) * up, for `count` elements.
#pragma once

#include <cstdint>

namespace tessera::kernels {

template <typename T>
void SwiGlu(const T* gate, const T* up, int64_t count, T* y);

template <typename T>
void SwiGluBackward(const T* dy, const T* gate, const T* up, int64_t count, T* dgate, T* dup);

}  // namespace tessera::kernels
