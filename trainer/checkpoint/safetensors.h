// The safetensors format: the length of a header, that header in JSON, and then the tensors' bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndex = "model.safetensors.index.json";

// Convert between a dtype and its safetensors name, such as "BF16". Both return nullopt for an
// unsupported dtype.
std::optional<std::string_view> SafetensorsName(at::ScalarType dtype);
std::optional<at::ScalarType> SafetensorsDtype(const Json& name);

// Returns nullopt unless `json` lists at most 16 sizes whose product is below 2^56.
std::optional<std::vector<int64_t>> ParseShape(const Json& json);

// Whether `name` is a single path component, which cannot lead out of the folder that it is in.
bool IsPlainFileName(std::string_view name);

// Whether the folder has a kWeightsFile or a kWeightsIndex.
bool HasPublishedWeights(const std::filesystem::path& folder);

// Reads and checks the headers of one file, or of a folder's kWeightsFile or kWeightsIndex.
absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& file_or_folder);

struct SafetensorsEntry {
  int64_t bytes() const;

  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
};

// Returns the bytes that precede the data of `entries`, which must follow in this order. Readers
// that memory-map the file need the wider dtypes to come first, for alignment.
std::string SafetensorsHeader(const std::vector<SafetensorsEntry>& entries);

}  // namespace tessera
