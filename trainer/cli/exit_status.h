// Turns a status or an exception into the trainer's exit status and error message.
#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"

namespace tessera {

inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kResumable = 75;  // EX_TEMPFAIL

int ExitStatus(const absl::Status& status);

// Prints the error, if there is one, to stderr, and returns its exit status.
int PrintError(const absl::Status& status);

// Returns the exit status of `run`. If `run` throws, logs the exception, passes its message to
// `report` and returns kFailed.
int Guarded(const std::function<int()>& run, const std::function<void(const std::string&)>& report);

}  // namespace tessera
