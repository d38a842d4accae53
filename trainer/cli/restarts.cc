#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <memory>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "parallel/launcher.h"
#include "trainer/cli/exit_status.h"
#include "trainer/cli/rank.h"
#include "trainer/job/stop_request.h"

namespace tessera {

namespace {

LaunchOptions OptionsFor(const Request& request, const std::vector<int>& forwarded) {
  // The launcher waits longer for a suspended rank than the other ranks do. Their report says more,
  // and should come first.
  LaunchOptions options{.forwarded = forwarded,
                        .max_suspended = request.world.timeout + std::chrono::seconds(10)};
  if (std::ranges::count(forwarded, SIGTERM) > 0) {
    options.takes_interrupt = [has_said = false]() mutable {
      if (!std::exchange(has_said, true) && CanWrite(STDERR_FILENO)) {
        absl::FPrintF(stderr, "\nStopping after this step. Another Ctrl-C stops without saving.\n");
      }
      return TakeInterrupt();
    };
  }
  return options;
}

// A rank prints its own errors, but not that it was killed.
int StatusOf(const LaunchResult& result) {
  const bool is_ours = result.exit_status <= kBadInput || result.exit_status == kResumable;
  if (result.exit_status == 0 || (result.rank_exited && is_ours)) return result.exit_status;
  return PrintError(
      absl::AbortedError(absl::StrCat(isatty(STDERR_FILENO) != 0 ? "\n" : "", result.failure)));
}

}  // namespace

int RunLaunchedRank(const Request& request, const Rendezvous& place,
                    const std::vector<int>& forwarded) {
  Attempt only;
  if (place.launcher == Rendezvous::Launcher::kOther) return RunRank(request, place, only);
  LaunchOptions options = OptionsFor(request, forwarded);
  options.first = place;
  const auto run = [&](const Rendezvous&) {
    setsid();
    OutliveParentWhileSaving();
    return RunRank(request, place, only);
  };
  const int status = StatusOf(LaunchLocalRanks(1, run, options));
  // torchrun takes any other status than 0 for a failure, and would restart the run.
  return status == kResumable && place.launcher == Rendezvous::Launcher::kTorchrun ? 0 : status;
}

int LaunchRanks(const Request& request, const std::vector<int>& forwarded) {
  const CommandLine& line = request.line;
  const int ranks = line.RanksToStart();
  LaunchOptions options = OptionsFor(request, forwarded);
  if (line.hosts) {
    options.first = {line.host_index.value() * ranks, *line.hosts * ranks, line.first_host,
                     line.port};
  }
  auto* const shared = static_cast<Attempt*>(
      mmap(nullptr, sizeof(Attempt), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  if (shared == MAP_FAILED) return PrintError(absl::ErrnoToStatus(errno, "Cannot map memory"));
  std::random_device entropy;
  const uint64_t launcher = std::uniform_int_distribution<uint64_t>()(entropy);
  for (int restarts = 0;; ++restarts) {
    auto* const attempt = std::construct_at(shared);
    attempt->launcher = launcher;
    attempt->number = restarts;
    const LaunchResult result = LaunchLocalRanks(
        ranks, [&](const Rendezvous& place) { return RunRank(request, place, *attempt); }, options);
    const int status = StatusOf(result);
    if (attempt->has_finished.test()) return status;
    if (status == kFailed && result.rank_exited && line.hosts && !attempt->has_reported.test()) {
      absl::FPrintF(stderr, "%s The cause is printed on another host.\n", result.failure);
    }
    if (status != kFailed || result.signalled || restarts == line.max_restarts.value_or(0)) {
      return status;
    }
    absl::FPrintF(stderr, "Restart %d of %d.\n", restarts + 1, line.max_restarts.value());
  }
}

}  // namespace tessera
