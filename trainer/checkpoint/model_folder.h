// A Hugging Face model's folder: its weights, and the small files beside them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kModelConfig = "config.json";

// The model's config and its tokenizer's files, by name.
using SideFiles = std::map<std::string, std::string>;

// Those that the folder has. It is a collective, in which the first rank reads.
absl::StatusOr<SideFiles> ReadSideFiles(const Group& group, const std::filesystem::path& folder);
SideFiles SideFilesAmong(const std::map<std::string, std::string>& files);

bool HasTokenizer(const SideFiles& files);

// The folder must be new or empty. It gets its kModelConfig last, and nothing after an error.
// Beyond `max_file_bytes`, the weights go into several files with an index.
absl::Status WriteModelFolder(const std::filesystem::path& folder, const StoredTensors& weights,
                              at::ScalarType dtype, const SideFiles& files,
                              int64_t max_file_bytes = 5'000'000'000);

}  // namespace tessera
