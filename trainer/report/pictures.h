// Writes what a model draws as PNG files.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "models/model.h"

namespace tessera {

// Enlarges a small picture by an integer factor. It replaces only its own pictures, and returns
// kAlreadyExists if another file is in the way.
absl::Status WritePicture(const std::filesystem::path& file, const at::Tensor& picture);

// Writes each picture as NAME-STEP.png in `folder`.
absl::Status WritePictures(const std::filesystem::path& folder, int64_t step,
                           const Pictures& pictures);

// Whether WritePictures has written the file.
bool IsPicture(const std::filesystem::path& file);

}  // namespace tessera
