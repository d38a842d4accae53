#include "trainer/job/stop_request.h"

#include <sys/prctl.h>

#include <atomic>
#include <chrono>
#include <csignal>

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> signalled = false;
std::atomic<Clock::rep> interrupted = 0;  // The time of the first SIGINT, in clock ticks.
std::optional<Clock::time_point> start;
bool outlives_parent = false;

void Catch(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void OnInterrupt(int signal) {
  if (TakeInterrupt()) return;
  Catch(signal, SIG_DFL);
  raise(signal);
}

}  // namespace

std::vector<int> CatchStopSignals() {
  start = Clock::now();
  std::vector<int> signals = {SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) signals.push_back(SIGHUP);  // Not under nohup.
  for (const int signal : signals) Catch(signal, [](int) { signalled = true; });
  Catch(SIGINT, OnInterrupt);
  return signals;
}

bool TakeInterrupt() {
  // A wrapper such as timeout sends SIGINT to its child, and at once again to its whole process
  // group. The two count as one.
  constexpr std::chrono::milliseconds kEcho(25);
  signalled = true;
  const Clock::rep now = Clock::now().time_since_epoch().count();
  Clock::rep first = 0;
  return interrupted.compare_exchange_strong(first, now) || Clock::duration(now - first) < kEcho;
}

void OutliveParentWhileSaving() { outlives_parent = true; }

void BeginLastSave() {
  if (outlives_parent) prctl(PR_SET_PDEATHSIG, 0);
}

StopRequest PendingStop(std::optional<double> max_seconds) {
  if (signalled) return StopRequest::kSignal;
  if (!max_seconds || !start) return StopRequest::kNone;
  const std::chrono::duration<double> elapsed = Clock::now() - *start;
  return elapsed.count() >= *max_seconds ? StopRequest::kTime : StopRequest::kNone;
}

}  // namespace tessera
