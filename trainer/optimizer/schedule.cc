#include "trainer/optimizer/schedule.h"

#include <cmath>
#include <numbers>

namespace tessera {

double Schedule::RateAt(int64_t step) const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step <= warmup_steps) return peak * ratio(step, warmup_steps);
  if (decay == Decay::kConstant) return peak;
  if (step >= last_step) return last;
  const double progress = ratio(step - warmup_steps, last_step - warmup_steps);
  const double left =
      decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return last + (peak - last) * left;
}

}  // namespace tessera
