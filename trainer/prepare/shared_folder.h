// Brings a folder that the first rank has prepared to the hosts that do not see it.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "parallel/world.h"

namespace tessera {

// Returns where this rank can read the files at the top of the first rank's `folder`: the folder
// itself if the rank sees them there, and otherwise a copy in `cache`, which later jobs reuse. The
// folder's path must determine its content. A collective.
absl::StatusOr<std::filesystem::path> ShareFolder(World& world, const std::filesystem::path& folder,
                                                  const std::filesystem::path& cache);

}  // namespace tessera
