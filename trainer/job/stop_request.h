// Reasons to end a run early, at a step from which it can be resumed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tessera {

enum class StopRequest : uint8_t { kNone, kTime, kSignal };

// From now on the signals that terminals and schedulers end a job with only ask for a stop, in this
// process and its forks, and the time runs. Returns those signals but SIGINT, of which only the
// first asks.
std::vector<int> CatchStopSignals();

// Counts a SIGINT, and returns whether it only asks for a stop. A signal handler may call it.
bool TakeInterrupt();

// As this process sees it.
StopRequest PendingStop(std::optional<double> max_seconds);

}  // namespace tessera
