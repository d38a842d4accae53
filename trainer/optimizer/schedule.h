// The learning rate over time: a linear warm-up, a stable stretch, and a decay. Each is optional.
#pragma once

#include <cstdint>
#include <optional>

namespace tessera {

// Time is counted in steps or in tokens, and a step's time is the count at its end.
struct Schedule {
  enum class Decay : uint8_t { kConstant, kLinear, kCosine, kSqrt, kInverseSqrt, kHalfCosine };

  double peak = 0;
  int64_t warmup = 0;
  Decay decay = Decay::kConstant;
  int64_t end = 0;
  // The learning rate from `end` on, if there is a decay. If unset, the decay would reach 0 one
  // step later.
  std::optional<double> last;
  int64_t stable_until = 0;
  // The time that the first step takes, and the last.
  int64_t first_step = 1;
  int64_t last_step = 1;

  double RateAt(int64_t time) const;
};

}  // namespace tessera
