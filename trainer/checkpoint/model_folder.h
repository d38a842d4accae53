// Reads and writes a Hugging Face model folder: the weights, and the small "side files" beside
// them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kModelConfig = "config.json";
inline constexpr const char* kAdapterConfig = "adapter_config.json";

// The contents of the model's config and tokenizer files, by file name.
using SideFiles = std::map<std::string, std::string>;

// Returns the side files that `folder` has. A collective, in which the first rank reads.
absl::StatusOr<SideFiles> ReadSideFiles(const Group& group, const std::filesystem::path& folder);
// Returns the entries of `files` whose names are those of side files.
SideFiles SideFilesAmong(const std::map<std::string, std::string>& files);

bool HasTokenizer(const SideFiles& files);

// Writes `weights`, cast to `dtype` unless they keep their own, and `files` into a new or empty
// folder. The config is written last, and after an error everything written is removed. Weights
// larger than `max_file_bytes` are split into several files with an index.
absl::Status WriteModelFolder(const std::filesystem::path& folder, const StoredTensors& weights,
                              at::ScalarType dtype, const SideFiles& files,
                              int64_t max_file_bytes = 5'000'000'000,
                              const std::string& weights_file = kWeightsFile);

}  // namespace tessera
