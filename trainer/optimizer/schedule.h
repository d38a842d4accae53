// The learning rate of each step: a linear warm-up, and then a decay or none.
#pragma once

#include <cstdint>
#include <optional>

namespace tessera {

struct Schedule {
  enum class Decay : uint8_t { kConstant, kLinear, kCosine };

  double peak = 0;
  int64_t warmup_steps = 0;
  Decay decay = Decay::kConstant;
  int64_t last_step = 0;
  // The learning rate at `last_step`, if there is a decay. If unset, the decay would reach 0 one
  // step later.
  std::optional<double> last;

  // Steps count from 1.
  double RateAt(int64_t step) const;
};

}  // namespace tessera
