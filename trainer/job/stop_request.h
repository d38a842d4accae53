// Requests to stop a run early, by a signal or a time limit, at a step from which it can be
// resumed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tessera {

enum class StopRequest : uint8_t { kNone, kTime, kSignal };

// Installs handlers, in this process and its forks, that turn termination signals into stop
// requests, and starts the clock of `max_seconds`. Returns the signals that it handles, except
// SIGINT: only the first SIGINT is a request, and a second one ends the process.
std::vector<int> CatchStopSignals();

// Counts a SIGINT, and returns whether it is the first, which only requests a stop. A signal
// handler may call it.
bool TakeInterrupt();

// A process that is killed when its parent dies (see parallel/launcher.h) calls the first function
// to be spared that once it has called the second, when its job has agreed to stop and save.
void OutliveParentWhileSaving();
void BeginLastSave();

// Whether this process has been signalled or has run out of time. Other ranks may not agree yet.
StopRequest PendingStop(std::optional<double> max_seconds);

}  // namespace tessera
