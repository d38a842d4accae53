// A stopwatch for timeouts. After Ctrl-Z or a scheduler's suspension of a whole job, no rank is
// late.
#pragma once

#include <algorithm>
#include <chrono>

namespace tessera {

class AwakeTime {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kReadEvery{500};

  // A gap of far more than kReadEvery since the last call counts as a short one.
  Clock::duration Read() {
    const Clock::time_point now = Clock::now();
    total_ += std::min<Clock::duration>(now - last_, 2 * kReadEvery);
    last_ = now;
    return total_;
  }

 private:
  Clock::time_point last_ = Clock::now();
  Clock::duration total_{};
};

}  // namespace tessera
