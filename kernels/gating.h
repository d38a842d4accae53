// The gating functions that the CPU and GPU kernels share. Each has the form
// y = g * sigmoid(z(g)) * v, for a gate g and values v, except that kSigmoid lacks the factor g.
#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace tessera::kernels {

enum class Gating : uint8_t {
  kSigmoid,   // z = g
  kSilu,      // z = g
  kGeluTanh,  // z = g * (kGeluLinear + kGeluCubic * g^2), which is GELU's tanh approximation.
  // gpt-oss's: z = kClampedSlope * g. First g is clamped from above at kClampLimit, and v is
  // clamped on both sides and then raised by 1.
  kClampedSilu,
};

// The inputs of a gating function, whose result is multiplied by the row's scale.
struct GatedRows {
  Gating gating;
  Matrix gate;
  Matrix values;
  const float* scales;  // One for each row, or null.
};

inline constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;
inline constexpr double kClampedSlope = 1.702;
inline constexpr double kClampLimit = 7;

}  // namespace tessera::kernels
