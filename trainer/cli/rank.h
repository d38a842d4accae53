// The life of one rank's process: it joins the job, runs the command, and leaves or fails.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "parallel/rendezvous.h"
#include "trainer/cli/request.h"

namespace tessera {

// One start of a host's ranks.
struct Attempt {
  uint64_t launcher = 0;  // Random, and the same for all its attempts.
  int number = 0;
  std::atomic_flag has_spoken;    // Whether one of them has printed a failure.
  std::atomic_flag has_finished;  // Whether one has failed only after the job's work was done.
};

// Returns the exit status, or ends the process if the job breaks.
int RunRank(const Request& request, const Rendezvous& place, Attempt& attempt);

// Returns the exit status. The `forwarded` signals are passed on to the ranks. If SIGTERM is among
// them, a first Ctrl-C counts as one.
int LaunchRanks(const Request& request, const std::vector<int>& forwarded);

}  // namespace tessera
