// Runs the ranks of a job as processes on this host.
//
//   return LaunchLocalRanks(4, [](const Rendezvous& place) {
//            World world = World::Join(place).value();
//            ...
//            return 0;
//          }).exit_status;
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "parallel/rendezvous.h"

namespace tessera {

struct LaunchOptions {
  // Signals that do not stop the job, but are forwarded to the ranks. The ranks inherit this
  // process's handlers.
  std::vector<int> forwarded;
  // In a job on several hosts, the Rendezvous of this host's first rank. If it is set, the launcher
  // serves no store.
  std::optional<Rendezvous> first;
  // A rank that stays suspended for this long, for example by SIGSTOP, counts as failed.
  std::chrono::milliseconds max_suspended = std::chrono::minutes(10);
  // Called at each SIGINT. If it returns true, the ranks get a SIGTERM and time to act on it,
  // rather than being stopped.
  std::function<bool()> takes_interrupt;
};

struct LaunchResult {
  // 0 if every rank returned 0. Otherwise the first failed rank's status, or 1 if a signal ended it
  // or the job was interrupted.
  int exit_status = 0;
  // What went wrong, such as "Rank 3 exited with status 7."
  std::string failure;
  // Whether the failed rank exited by itself, and so has had the chance to print its own error.
  bool rank_exited = false;
  // Whether the launcher received a signal to stop, even one that it only forwarded. SIGQUIT does
  // not count.
  bool signalled = false;
};

// Forks a process for each rank, whose exit status is what `rank_main` returns, and serves their
// store on a free loopback port. When a rank fails, or on SIGINT, SIGTERM or SIGHUP, it stops the
// rest. It returns when all have ended; if this process is killed instead, they die with it.
//
// Call it before anything starts a thread, as a parallel tensor operation does: a forked child has
// none of its parent's other threads.
LaunchResult LaunchLocalRanks(int ranks, const std::function<int(const Rendezvous&)>& rank_main,
                              const LaunchOptions& options = {});

}  // namespace tessera
