// Maps a part of an anonymous file that a group's members share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace tessera {

// It stays mapped while the result or a copy of it lives. Members that are threads of one process
// get the same address, without which ThreadSanitizer could not see a race between them.
absl::StatusOr<std::shared_ptr<std::byte>> MapShared(int fd, int64_t offset, int64_t bytes);

}  // namespace tessera
