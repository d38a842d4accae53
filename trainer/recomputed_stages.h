// Which of a model's stages backward runs again.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "models/model.h"

namespace tessera {

struct RecomputeOptions {
  int64_t every = 0;                  // Of the blocks, from the first. 0 means none.
  std::vector<std::string> patterns;  // Of the names of more stages.
};

// A flag for each stage. It is an error if an option chooses nothing.
absl::StatusOr<std::vector<bool>> RecomputedStages(const std::vector<Stage>& stages,
                                                   const RecomputeOptions& options);

}  // namespace tessera
