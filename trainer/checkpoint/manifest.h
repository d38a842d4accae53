// manifest.json: what a checkpoint holds, and where. docs/checkpoint_format.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/large_file.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr std::string_view kNotesPrefix = "note-";
inline constexpr const char* kWholeTensorsFile = "state.safetensors";

// Whether a checkpoint may have a file of this name.
bool IsCheckpointFile(const std::string& name);
std::string RankFile(size_t rank);

struct Manifest {
  static constexpr int64_t kMaxBytes = 1 << 30;

  // Whether `folder` has a manifest.json that Tessera wrote, even if it has been damaged since.
  static bool IsIn(const std::filesystem::path& folder);

  // The text of a checkpoint's manifest, unchecked.
  static absl::StatusOr<std::string> ReadText(const std::filesystem::path& folder);

  // Returns kUnimplemented for a newer version of the format. Any other error means damage.
  static absl::StatusOr<Manifest> Parse(std::string_view text, const std::filesystem::path& folder);

  std::string ToText() const;

  std::string name;  // The folder name that the checkpoint was saved under.
  int64_t step = 0;
  std::map<std::string, int64_t> counters;
  std::map<std::string, FileSummary> files;  // Every file except the manifest itself.
  StoredTensors stored;
  bool is_timed = false;
};

// Convert a Region to and from JSON, which omits the whole tensor's shape. RegionFromJson throws a
// Json::exception for malformed input.
Json RegionToJson(const Region& region);
Region RegionFromJson(const Json& json, const std::vector<int64_t>& shape);

}  // namespace tessera
