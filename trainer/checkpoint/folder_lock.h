// Keeps a second run out of a folder of checkpoints, by flock on a file in it.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/large_file.h"

namespace tessera {

inline constexpr const char* kLockFile = ".lock";

// The lock holds while a copy of the result lives, or the process. It is an error if another run
// has it, or if it would keep none out.
absl::StatusOr<Descriptor> LockFolder(const std::filesystem::path& folder);

// For a folder that is locked: it is an error if this process could take the lock too. Some network
// file systems keep their locks to one host.
absl::Status CheckLockHolds(const std::filesystem::path& folder);

}  // namespace tessera
