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
  // These signals stop nothing, but are passed on to the ranks, which inherit this process's
  // handlers.
  std::vector<int> forwarded;
  // In a job of several hosts, the place of this host's first rank. No store is served then.
  std::optional<Rendezvous> first;
  // A rank that stays suspended for so long, as by SIGSTOP, has failed.
  std::chrono::milliseconds max_suspended = std::chrono::minutes(10);
  // It is asked at each SIGINT. If it returns true, the ranks get a SIGTERM, and time to act on it.
  std::function<bool()> takes_interrupt;
};

struct LaunchResult {
  // 0 if every rank returned 0. Otherwise the first failed rank's status, or 1 if a signal ended it
  // or the job was interrupted.
  int exit_status = 0;
  // What went wrong, such as "Rank 3 exited with status 7."
  std::string failure;
  // The failed rank ended by itself, and so has had its chance to say why.
  bool rank_exited = false;
  // This process got a signal to stop, which SIGQUIT is not, whether or not it passed it on.
  bool signalled = false;
};

// Forks a process for each rank, whose exit status is what `rank_main` returns, and serves their
// store on a free loopback port. When a rank fails, or on SIGINT, SIGTERM or SIGHUP, it stops the
// rest. It returns when all have ended; if this process is killed instead, they die with it.
//
// Call it before anything starts a thread, as a parallel tensor operation does: a fork has none.
LaunchResult LaunchLocalRanks(int ranks, const std::function<int(const Rendezvous&)>& rank_main,
                              const LaunchOptions& options = {});

}  // namespace tessera
