#include "trainer/optimizer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera {

double Schedule::RateAt(int64_t step) const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step <= warmup_steps) return peak * ratio(step, warmup_steps);
  const int64_t peak_step = std::max<int64_t>(warmup_steps, 1);
  if (decay == Decay::kConstant || step == peak_step) return peak;
  const double floor = last.value_or(0);
  const int64_t floor_step = last ? last_step : last_step + 1;
  if (step >= floor_step) return floor;
  const double progress = ratio(step - peak_step, floor_step - peak_step);
  const double left =
      decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return floor + (peak - floor) * left;
}

}  // namespace tessera
