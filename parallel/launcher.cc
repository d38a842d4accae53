#include "parallel/launcher.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <exception>
#include <map>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kGraceBeforeKill = std::chrono::seconds(3);
constexpr auto kStoreTimeout = std::chrono::minutes(1);
constexpr auto kTick = std::chrono::milliseconds(100);

// Runs one rank in a forked child. Never returns, because the caller's stack and exit handlers
// belong to the launcher.
[[noreturn]] void RunAsChildRank(const Rendezvous& place, pid_t launcher,
                                 const sigset_t& signal_mask,
                                 const std::function<int(const Rendezvous&)>& rank_main) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(1);
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches every process, and is the launcher's to handle.
  pthread_sigmask(SIG_SETMASK, &signal_mask, nullptr);
  int status = 1;
  try {
    status = rank_main(place);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Rank %d: %s\n", place.rank, error.what());
  }
  std::fflush(nullptr);
  _exit(status);
}

class Supervisor {
 public:
  explicit Supervisor(LaunchOptions options) : options_(std::move(options)) {}

  void Add(pid_t pid, int rank) { running_[pid] = rank; }

  // Stops all ranks. Only the first reason is kept, since later failures are its consequences.
  void Stop(LaunchResult reason) {
    if (kill_at_) return;
    result_ = std::move(reason);
    kill_at_ = Clock::now() + kGraceBeforeKill;
    SignalAll(Forwards(SIGTERM) ? SIGKILL : SIGTERM);
  }

  // `signals` must be blocked.
  LaunchResult WaitForAll(const sigset_t& signals) {
    bool signalled = false;
    while (!running_.empty()) {
      const timespec tick{.tv_nsec = std::chrono::nanoseconds(kTick).count()};
      const int signal = sigtimedwait(&signals, nullptr, &tick);
      signalled |= signal > 0 && signal != SIGCHLD && signal != SIGQUIT;
      if (Forwards(signal)) {
        SignalAll(signal);
      } else if (signal == SIGINT && options_.takes_interrupt && options_.takes_interrupt()) {
        SignalAll(SIGTERM);
      } else if (signal > 0 && signal != SIGCHLD) {
        Stop({1, absl::StrCat("Stopped by signal ", signal, " (", strsignal(signal), ").")});
      }
      std::erase_if(running_,
                    [this](const auto& child) { return Reap(child.first, child.second); });
      if (signal < 0) CountTick();
      if (kill_at_ && Clock::now() > *kill_at_) SignalAll(SIGKILL);
    }
    result_.signalled = signalled;
    return result_;
  }

 private:
  bool Forwards(int signal) const { return std::ranges::count(options_.forwarded, signal) > 0; }

  // Adds a tick to the time of each suspended rank. It reads no clock, because time during which
  // the launcher was suspended too must not count.
  void CountTick() {
    for (auto& [rank, time] : suspended_) {
      time += kTick;
      if (time <= options_.max_suspended) continue;
      Stop({1, absl::StrCat("Rank ", rank, " has been stopped by a signal for ",
                            std::chrono::duration<double>(options_.max_suspended).count(), " s.")});
    }
  }

  // Returns whether the process has ended.
  bool Reap(pid_t pid, int rank) {
    int status = 0;
    if (waitpid(pid, &status, WNOHANG | WUNTRACED | WCONTINUED) == 0) return false;
    suspended_.erase(rank);
    if (WIFSTOPPED(status)) suspended_[rank] = {};
    if (WIFSTOPPED(status) || WIFCONTINUED(status)) return false;
    if (WIFSIGNALED(status)) {
      const int signal = WTERMSIG(status);
      Stop({1, absl::StrCat(
                   "Rank ", rank, " was ended by signal ", signal, " (", strsignal(signal), ").",
                   signal == SIGKILL ? " The kernel does that when memory runs out." : "")});
    } else if (const int code = WEXITSTATUS(status); code != 0) {
      Stop({code, absl::StrCat("Rank ", rank, " exited with status ", code, "."),
            /*rank_exited=*/true});
    }
    return true;
  }

  void SignalAll(int signal) const {
    for (const auto& [pid, rank] : running_) {
      // A process that was just reaped is no longer a child, and its pid may have been reused.
      siginfo_t info{};
      if (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0) kill(pid, signal);
    }
  }

  LaunchOptions options_;
  std::map<pid_t, int> running_;
  std::map<int, std::chrono::milliseconds> suspended_;  // By rank.
  std::optional<Clock::time_point> kill_at_;
  LaunchResult result_;
};

}  // namespace

LaunchResult LaunchLocalRanks(int ranks, const std::function<int(const Rendezvous&)>& rank_main,
                              const LaunchOptions& options) {
  std::optional<Rendezvous> first = options.first;
  std::optional<LoopbackListener> listener;
  if (!first) {
    const absl::StatusOr<LoopbackListener> opened = LoopbackListener::Open();
    if (!opened.ok()) return {1, std::string(opened.status().message())};
    listener = *opened;
    first = {.world_size = ranks, .port = opened->port, .launcher_serves_store = true};
  }

  // If SIGCHLD were ignored, the kernel would throw the ranks' statuses away.
  const struct sigaction usual{};
  struct sigaction old_action{};
  sigaction(SIGCHLD, &usual, &old_action);
  const absl::Cleanup restore_action = [&] { sigaction(SIGCHLD, &old_action, nullptr); };

  sigset_t signals;
  sigset_t old_mask;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup SIGHUP must stay ignored. If it were blocked, sigtimedwait would still receive
    // it.
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  for (const int signal : options.forwarded) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, &old_mask);
  const absl::Cleanup restore_mask = [&] { pthread_sigmask(SIG_SETMASK, &old_mask, nullptr); };

  Supervisor supervisor(options);
  const pid_t launcher = getpid();
  std::fflush(nullptr);
  for (int rank = first->rank; rank < first->rank + ranks; ++rank) {
    const pid_t pid = fork();
    if (pid == 0) {
      if (listener) close(listener->fd);
      first->rank = rank;
      RunAsChildRank(*first, launcher, old_mask, rank_main);
    }
    if (pid < 0) {
      supervisor.Stop({1, absl::StrCat("Could not start rank ", rank, ": ", std::strerror(errno))});
      break;
    }
    supervisor.Add(pid, rank);
  }
  // The store has a thread, so it starts after the forks. Until then, connections queue.
  const auto store = listener ? listener->Serve(kStoreTimeout) : c10::intrusive_ptr<c10d::Store>();
  return supervisor.WaitForAll(signals);
}

}  // namespace tessera
