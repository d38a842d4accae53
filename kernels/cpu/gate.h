// Gating of one row, times `scale`. kernels/gating.h has the formulas.
#pragma once

#include <cstdint>

#include "kernels/gating.h"

namespace tessera::kernels {

template <typename T>
struct GatedRow {
  Gating gating;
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
