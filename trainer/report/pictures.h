// Writes what a model draws as PNG files.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "models/model.h"

namespace tessera {

// Each becomes pictures/NAME-STEP.png in the folder of a run. A small one is enlarged by a whole
// factor.
absl::Status WritePictures(const std::filesystem::path& out, int64_t step,
                           const Pictures& pictures);

}  // namespace tessera
