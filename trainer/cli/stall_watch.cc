#include "trainer/cli/stall_watch.h"

#include <pthread.h>

#include <ctime>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/heartbeat.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

// A collective's own timeout says more, and should come first.
constexpr std::chrono::seconds kHeadStart(6);

// How long a value has stayed the same.
template <typename Value>
class Unchanged {
 public:
  AwakeTime::Clock::duration Since(const Value& now) {
    if (std::exchange(last_, now) != now) time_ = {};
    return time_.Read();
  }

 private:
  Value last_{};
  AwakeTime time_;
};

}  // namespace

StallWatch::StallWatch(std::chrono::milliseconds timeout,
                       std::shared_ptr<const CallHistory> history,
                       std::function<void(const std::string&)> fail) {
  clockid_t cpu_clock{};
  pthread_getcpuclockid(pthread_self(), &cpu_clock);
  thread_ = std::jthread([=, this, history = std::move(history), fail = std::move(fail)] {
    const std::string how_long = absl::StrCat(std::chrono::duration<double>(timeout).count(), " s");
    Unchanged<std::tuple<time_t, int64_t, uint64_t>> activity;
    Unchanged<std::optional<std::string>> waiting;
    while (!done_.WaitForNotificationWithTimeout(absl::FromChrono(AwakeTime::kReadEvery))) {
      timespec used{};
      clock_gettime(cpu_clock, &used);
      if (LongWait::IsOn()) Heartbeat();
      const std::optional<std::string> call = history ? history->Awaited() : std::nullopt;
      if (waiting.Since(call) > timeout + kHeadStart && call) {
        return fail(absl::StrCat("The ", *call, " timed out after ", how_long, "."));
      }
      if (activity.Since({used.tv_sec, used.tv_nsec, Heartbeats()}) > timeout + kHeadStart) {
        return fail(absl::StrCat("It has been blocked for over ", how_long,
                                 ", as by a file system that hangs, and has timed out. The limit "
                                 "is parallelism.timeout_seconds."));
      }
    }
  });
}

}  // namespace tessera
