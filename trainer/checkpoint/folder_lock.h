// Keeps a second run out of a folder of checkpoints, by flock on a file in it.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/large_file.h"

namespace tessera {

inline constexpr const char* kLockFile = ".lock";

// Locks `folder` until the last copy of the returned descriptor is destroyed, or the process ends.
// It is an error if another run holds the lock, or if the file system does not enforce locks.
absl::StatusOr<Descriptor> LockFolder(const std::filesystem::path& folder);

// Checks that a folder that is already locked cannot be locked again by this process. Other ranks
// call it too, because some network file systems enforce locks only within one host.
absl::Status CheckLockHolds(const std::filesystem::path& folder);

}  // namespace tessera
