// Runs the ranks of a job as processes on this host.
//
//   return LaunchLocalRanks(4, [](const Rendezvous& place) {
//            World world = World::Join(place).value();
//            ...
//            return 0;
//          }).exit_status;
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "parallel/rendezvous.h"

namespace tessera {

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
// The `forwarded` signals stop nothing, but are passed on to the ranks, which inherit this
// process's handlers.
//
// In a job of several hosts, `first` is the place of this host's first rank, and no store is
// served.
//
// Call it before anything starts a thread, as a parallel tensor operation does: a fork has none.
LaunchResult LaunchLocalRanks(int ranks, const std::function<int(const Rendezvous&)>& rank_main,
                              const std::vector<int>& forwarded = {},
                              std::optional<Rendezvous> first = {});

}  // namespace tessera
