// Launches a host's ranks, and runs each: a rank joins the job, runs the command, and leaves or
// fails.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "parallel/rendezvous.h"
#include "trainer/cli/request.h"

namespace tessera {

// One start of a host's ranks, in memory that they share. Each restart is a new attempt.
struct Attempt {
  uint64_t launcher = 0;  // A random id of the launcher, the same for all its attempts.
  int number = 0;
  std::atomic_flag has_reported;  // Whether a rank has printed a failure.
  std::atomic_flag has_finished;  // Whether a rank failed only after the job's work was done.
};

// Runs one rank. Returns its exit status, or ends the process if a rank throws or the job breaks.
int RunRank(const Request& request, const Rendezvous& place, Attempt& attempt);

// Runs a rank of another launcher. torchrun and mpirun kill their processes soon after a SIGTERM,
// so under them the rank is a child in a session of its own, which can finish its last save.
int RunLaunchedRank(const Request& request, const Rendezvous& place,
                    const std::vector<int>& forwarded);

// Forks this host's ranks, restarts them up to --max_restarts times, and returns the exit status.
// The `forwarded` signals are passed on to the ranks. If SIGTERM is among them, the first Ctrl-C
// counts as a SIGTERM.
int LaunchRanks(const Request& request, const std::vector<int>& forwarded);

}  // namespace tessera
