// Starts a host's ranks, and starts them again after a failure, up to --max_restarts times.
#pragma once

#include <vector>

#include "trainer/launch/request.h"

namespace tessera {

// Returns the exit status. The `forwarded` signals are passed on to the ranks. If SIGTERM is among
// them, a first Ctrl-C counts as one.
int LaunchRanks(const Request& request, const std::vector<int>& forwarded);

}  // namespace tessera
