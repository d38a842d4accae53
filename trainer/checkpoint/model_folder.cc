#include "trainer/checkpoint/model_folder.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/json.h"
#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxSideFileBytes = 100'000'000;

// Each file's name, and whether its presence means that the model has a tokenizer.
constexpr auto kSideFiles =
    std::to_array<std::pair<const char*, bool>>({{kModelConfig, false},
                                                 {"generation_config.json", false},
                                                 {"added_tokens.json", false},
                                                 {"chat_template.jinja", false},
                                                 {"chat_template.json", false},
                                                 {"merges.txt", false},
                                                 {"special_tokens_map.json", false},
                                                 {"tekken.json", true},
                                                 {"tokenizer.json", true},
                                                 {"tokenizer.model", true},
                                                 {"tokenizer_config.json", true},
                                                 {"vocab.json", true},
                                                 {"vocab.txt", true}});

absl::Status WriteWeights(const fs::path& path, const std::vector<SafetensorsEntry>& entries,
                          const StoredTensors& weights) {
  OutputFile file(path);
  file.Append(SafetensorsHeader(entries));
  for (const auto& [name, dtype, shape] : entries) {
    const Region whole = Region::Whole(shape);
    for (const Range chunk : Chunks(whole.elements, kChunkElements)) {
      TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, weights.Read(name, whole.Slice(chunk)));
      const at::Tensor cast = values.to(dtype);
      if (!cast.isfinite().all().item<bool>()) {
        return BadInput(name, " has values that are not finite as ", toString(dtype), ".");
      }
      file.Append(BytesOf(cast));
    }
  }
  return file.Finish().status();
}

absl::Status WriteFiles(const fs::path& folder, const StoredTensors& weights, at::ScalarType dtype,
                        SideFiles files, int64_t max_file_bytes, std::vector<fs::path>& written) {
  std::vector<std::vector<SafetensorsEntry>> groups;
  int64_t total = 0;
  for (int64_t room = 0; const auto& [name, tensor] : weights.tensors) {
    const SafetensorsEntry entry{name, dtype, tensor.shape};
    if (groups.empty() || entry.bytes() > room) {
      groups.emplace_back();
      room = max_file_bytes;
    }
    groups.back().push_back(entry);
    room -= entry.bytes();
    total += entry.bytes();
  }
  Json index = {{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::string name = groups.size() == 1 ? kWeightsFile
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  i + 1, groups.size());
    for (const SafetensorsEntry& entry : groups[i]) index["weight_map"][entry.name] = name;
    TESSERA_RETURN_IF_ERROR(WriteWeights(written.emplace_back(folder / name), groups[i], weights));
  }
  if (groups.size() > 1) files[kWeightsIndex] = index.dump(2) + "\n";
  for (const bool config : {false, true}) {
    for (const auto& [name, content] : files) {
      if ((name == kModelConfig) != config) continue;
      TESSERA_RETURN_IF_ERROR(WriteFileWhole(written.emplace_back(folder / name),
                                             [&](std::ostream& stream) { stream << content; }));
    }
  }
  return SyncToDisk(folder);
}

}  // namespace

absl::StatusOr<SideFiles> ReadSideFiles(const Group& group, const fs::path& folder) {
  SideFiles files;
  for (const auto& [name, makes_tokenizer] : kSideFiles) {
    TESSERA_ASSIGN_OR_RETURN(const std::string content, FromFirstRank(group, [&] {
                               std::error_code error;
                               return fs::exists(fs::symlink_status(folder / name, error))
                                          ? ReadFileWhole(folder / name, kMaxSideFileBytes)
                                          : std::string();
                             }));
    // transformers would not read an exported file with a byte order mark.
    if (!content.empty()) files[name] = absl::StripPrefix(content, "\xEF\xBB\xBF");
  }
  return files;
}

SideFiles SideFilesAmong(const std::map<std::string, std::string>& files) {
  SideFiles found;
  for (const auto& [name, makes_tokenizer] : kSideFiles) {
    if (files.contains(name)) found[name] = files.at(name);
  }
  return found;
}

bool HasTokenizer(const SideFiles& files) {
  return std::ranges::any_of(
      kSideFiles, [&](const auto& file) { return file.second && files.contains(file.first); });
}

absl::Status WriteModelFolder(const fs::path& folder, const StoredTensors& weights,
                              at::ScalarType dtype, const SideFiles& files,
                              int64_t max_file_bytes) {
  std::error_code error;
  const bool created = fs::create_directories(folder, error);
  if (error) {
    return BadInput("Cannot create the folder ", folder.string(), ": ", error.message(), ".");
  }
  if (!fs::is_empty(folder, error)) {
    return BadInput(folder.string(),
                    " is not empty, and nothing in it is replaced. Name a new folder.");
  }
  std::vector<fs::path> written;
  absl::Status status = WriteFiles(folder, weights, dtype, files, max_file_bytes, written);
  if (status.ok()) return status;
  if (created) written.push_back(folder);
  for (const fs::path& path : written) fs::remove(path, error);
  return status;
}

}  // namespace tessera
