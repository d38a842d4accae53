// Reasons to end a run early, at a step from which it can be resumed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tessera {

enum class StopRequest : uint8_t { kNone, kTime, kSignal };

// From now on SIGTERM and SIGUSR1 only ask for a stop, in this process and its forks, and the time
// runs. Returns those signals.
std::vector<int> CatchStopSignals();

// As this process sees it.
StopRequest PendingStop(std::optional<double> max_seconds);

}  // namespace tessera
