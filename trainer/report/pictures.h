// Writes what a model draws as PNG files.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "models/model.h"

namespace tessera {

// Each becomes NAME-STEP.png in the folder, and a small one is enlarged by a whole factor. It
// replaces no file but another such picture, and the error for one in the way is kAlreadyExists.
absl::Status WritePictures(const std::filesystem::path& folder, int64_t step,
                           const Pictures& pictures);

// Whether WritePictures has written the file.
bool IsPicture(const std::filesystem::path& file);

}  // namespace tessera
