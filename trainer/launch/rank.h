// The life of one rank's process: it joins the job, runs the command, and leaves or fails.
#pragma once

#include <atomic>

#include "parallel/rendezvous.h"
#include "trainer/launch/request.h"

namespace tessera {

// One start of a host's ranks.
struct Attempt {
  bool is_restart = false;
  std::atomic_flag has_spoken;  // Whether one of them has printed a failure.
};

// Returns the exit status, or ends the process if the job breaks.
int RunRank(const Request& request, const Rendezvous& place, Attempt& attempt);

}  // namespace tessera
