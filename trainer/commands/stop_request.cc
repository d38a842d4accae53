#include "trainer/commands/stop_request.h"

#include <atomic>
#include <chrono>
#include <csignal>

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> signalled = false;
std::optional<Clock::time_point> start;

}  // namespace

std::vector<int> CatchStopSignals() {
  start = Clock::now();
  struct sigaction action{};
  action.sa_handler = [](int) { signalled = true; };
  action.sa_flags = SA_RESTART;
  std::vector<int> signals = {SIGTERM, SIGUSR1};
  for (const int signal : signals) sigaction(signal, &action, nullptr);
  return signals;
}

StopRequest PendingStop(std::optional<double> max_seconds) {
  if (signalled) return StopRequest::kSignal;
  if (!max_seconds || !start) return StopRequest::kNone;
  const std::chrono::duration<double> elapsed = Clock::now() - *start;
  return elapsed.count() >= *max_seconds ? StopRequest::kTime : StopRequest::kNone;
}

}  // namespace tessera
