// The checkpoints with the lowest validation losses. Each has a file NAME.best beside it, which
// holds its loss and keeps it from being pruned. Only the first rank calls these functions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace tessera {

struct BestCheckpoint {
  double loss;
  std::filesystem::path folder;
};

// The marked checkpoints in a checkpoint directory, the best first.
std::vector<BestCheckpoint> ListBest(const std::filesystem::path& directory);

// Marks the checkpoint, and then takes the mark from all but the best `count`.
absl::Status MarkBest(const BestCheckpoint& checkpoint, int64_t count);

}  // namespace tessera
