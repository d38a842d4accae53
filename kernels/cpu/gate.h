// Gating of one row: y = sigmoid(gate) * values * scale, or for SwiGLU y = silu(gate) * values *
// scale.
#pragma once

#include <cstdint>

namespace tessera::kernels {

template <typename T>
struct GatedRow {
  bool is_swiglu;
  const T* gate;
  const T* values;
  float scale;
  int64_t width;
};

template <typename T>
void Gate(const GatedRow<T>& row, T* y);

template <typename T>
void GateBackward(const GatedRow<T>& row, const T* dy, T* dgate, T* dvalues);

}  // namespace tessera::kernels
