// How the trainer's outcomes become its exit status and its last words.
#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"

namespace tessera {

inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kResumable = 75;  // EX_TEMPFAIL

int ExitStatus(const absl::Status& status);

// The same, after printing an error.
int PrintError(const absl::Status& status);

// Returns the status of `run`, or logs what it throws and hands that to `report`.
int Guarded(const std::function<int()>& run, const std::function<void(const std::string&)>& report);

}  // namespace tessera
