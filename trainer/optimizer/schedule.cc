#include "trainer/optimizer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera {
namespace {

// Falls from 1 to 0 as `progress` rises from 0 to 1.
double ShareLeft(Schedule::Decay decay, double progress) {
  switch (decay) {
    case Schedule::Decay::kCosine:
      return (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Schedule::Decay::kHalfCosine:
      return 1 - std::sin(std::numbers::pi * progress / 2);
    case Schedule::Decay::kSqrt:
      return 1 - std::sqrt(progress);
    default:
      return 1 - progress;
  }
}

}  // namespace

double Schedule::RateAt(int64_t time) const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (time > 0 && time <= warmup) return peak * ratio(time, warmup);
  // Half a cosine goes on from a peak that the step before it had.
  const int64_t peak_time =
      std::max({warmup, decay == Decay::kHalfCosine ? 0 : first_step, stable_until});
  if (decay == Decay::kConstant || time <= peak_time) return peak;
  const double floor = last.value_or(0);
  if (decay == Decay::kInverseSqrt)
    return std::max(floor, peak * std::sqrt(ratio(peak_time, time)));
  const int64_t floor_time = last ? end : end + last_step;
  if (time >= floor_time) return floor;
  return floor + (peak - floor) * ShareLeft(decay, ratio(time - peak_time, floor_time - peak_time));
}

}  // namespace tessera
