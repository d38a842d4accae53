// Timeouts that do not count the time for which a process was suspended.
#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <utility>

namespace tessera {

// A stopwatch for timeouts. After Ctrl-Z or a scheduler's suspension of a whole job, no rank is
// late.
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

// Makes the call on a thread, and gives its result or its exception. If it takes longer, the future
// is not valid and the thread goes on, so the call must own all that it uses.
template <typename Call>
auto RunWithTimeout(std::chrono::milliseconds patience, Call call)
    -> std::future<decltype(call())> {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  AwakeTime waited;
  for (AwakeTime::Clock::duration left = patience; left.count() > 0;
       left = patience - waited.Read()) {
    if (result.wait_for(std::min<AwakeTime::Clock::duration>(left, AwakeTime::kReadEvery)) ==
        std::future_status::ready) {
      thread.join();
      return result;
    }
  }
  thread.detach();
  return {};
}

}  // namespace tessera
