// Timeouts that do not count the time for which a process was suspended.
#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <utility>

namespace tessera {

// A stopwatch that leaves out suspensions, so that no rank times out after Ctrl-Z or after a
// scheduler has suspended the whole job.
class AwakeTime {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kReadEvery{500};

  // Returns the time so far. Call it at least every kReadEvery: a much longer gap is taken for a
  // suspension, and counts as only 2 * kReadEvery.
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

// Runs `call` on a new thread, and returns a future with its result or its exception. If `call`
// takes longer than `timeout`, the future is not valid() and the thread keeps running, detached.
// So `call` must own everything that it uses.
template <typename Call>
auto RunWithTimeout(std::chrono::milliseconds timeout, Call call) -> std::future<decltype(call())> {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  AwakeTime waited;
  for (AwakeTime::Clock::duration left = timeout; left.count() > 0;
       left = timeout - waited.Read()) {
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
