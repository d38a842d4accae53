#include "trainer/checkpoint/model_folder.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/json.h"
#include "base/large_file.h"
#include "base/name_patterns.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxSideFileBytes = 100'000'000;

// A tokenizer's further chat templates are in this subfolder. In SideFiles, whose names must be
// plain file names, a dot takes the place of the slash.
constexpr const char* kTemplates = "additional_chat_templates";

// Patterns of the files' names, each with whether such a file means that there is a tokenizer.
constexpr auto kSideFiles = std::to_array<std::pair<const char*, bool>>({
    {kModelConfig, false},
    {"generation_config.json", false},
    {"*processor_config.json", false},
    {"added_tokens.json", false},
    {"chat_template.jinja", false},
    {"chat_template.json", false},
    {"additional_chat_templates.*.jinja", false},
    {"merges.txt", false},
    {"special_tokens_map.json", false},
    {"tokenization_*.py", false},
    {"tekken.json", true},
    {"tokenizer*.json", true},
    {"tokenizer.model.v*", true},
    {"*.model", true},
    {"*.tiktoken", true},
    {"vocab.json", true},
    {"vocab.txt", true},
});

bool IsSideFile(const std::string& name) {
  return !name.starts_with('.') && name == Printable(name) &&
         std::ranges::any_of(kSideFiles,
                             [&](const auto& file) { return Matches(file.first, name); });
}

fs::path PathOfSideFile(const fs::path& folder, std::string_view name) {
  return absl::ConsumePrefix(&name, absl::StrCat(kTemplates, ".")) ? folder / kTemplates / name
                                                                   : folder / name;
}

// Returns the names as one text, with a slash between them.
absl::StatusOr<std::string> ListSideFiles(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& [place, prefix] :
       {std::pair{folder, std::string()}, {folder / kTemplates, absl::StrCat(kTemplates, ".")}}) {
    TESSERA_ASSIGN_OR_RETURN(const FolderEntries entries, ListFolder(place));
    for (const fs::directory_entry& entry : entries) {
      const std::string name = prefix + entry.path().filename().string();
      std::error_code error;
      if (IsSideFile(name) && !entry.is_directory(error)) names.push_back(name);
    }
  }
  return absl::StrJoin(names, "/");
}

absl::Status WriteWeights(const fs::path& path, const std::vector<SafetensorsEntry>& entries,
                          const StoredTensors& weights) {
  OutputFile file(path);
  file.Append(SafetensorsHeader(entries));
  for (const auto& [name, dtype, shape] : entries) {
    const Region whole = Region::Whole(shape);
    for (const Range chunk : Chunks(whole.elements, kChunkElements)) {
      TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, weights.Read(name, whole.Slice(chunk)));
      const at::Tensor cast = values.to(dtype);
      if (!weights.tensors.at(name).keeps_dtype && !cast.isfinite().all().item<bool>()) {
        return BadInput(name, " has values that are not finite as ", toString(dtype), ".");
      }
      file.Append(BytesOf(cast));
    }
  }
  return file.Finish().status();
}

absl::Status WriteFiles(const fs::path& folder, const StoredTensors& weights, at::ScalarType dtype,
                        SideFiles files, int64_t max_file_bytes, const std::string& weights_file,
                        std::vector<fs::path>& written) {
  std::vector<std::vector<SafetensorsEntry>> groups;
  int64_t total = 0;
  for (int64_t room = 0; const auto& [name, tensor] : weights.tensors) {
    const SafetensorsEntry entry{name, tensor.keeps_dtype ? tensor.dtype : dtype, tensor.shape};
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
    const std::string name = groups.size() == 1 ? weights_file
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  i + 1, groups.size());
    std::ranges::stable_sort(groups[i], std::greater(), [](const SafetensorsEntry& entry) {
      return at::elementSize(entry.dtype);
    });
    for (const SafetensorsEntry& entry : groups[i]) index["weight_map"][entry.name] = name;
    TESSERA_RETURN_IF_ERROR(WriteWeights(written.emplace_back(folder / name), groups[i], weights));
  }
  if (groups.size() > 1) files[kWeightsIndex] = index.dump(2) + "\n";
  for (const bool config : {false, true}) {
    for (const auto& [name, content] : files) {
      if ((name == kModelConfig || name == kAdapterConfig) != config) continue;
      const fs::path path = PathOfSideFile(folder, name);
      if (std::error_code error; fs::create_directory(path.parent_path(), error)) {
        written.push_back(path.parent_path());
      }
      TESSERA_RETURN_IF_ERROR(WriteFileWhole(written.emplace_back(path),
                                             [&](std::ostream& stream) { stream << content; }));
    }
  }
  return SyncToDisk(folder);
}

}  // namespace

absl::StatusOr<SideFiles> ReadSideFiles(const Group& group, const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(const std::string names,
                           FromFirstRank(group, [&] { return ListSideFiles(folder); }));
  SideFiles files;
  for (const std::string_view name : absl::StrSplit(names, '/', absl::SkipEmpty())) {
    TESSERA_ASSIGN_OR_RETURN(const std::string content, FromFirstRank(group, [&] {
                               return ReadFileWhole(PathOfSideFile(folder, name),
                                                    kMaxSideFileBytes);
                             }));
    // transformers would not read an exported file with a byte order mark.
    if (!content.empty()) files[std::string(name)] = absl::StripPrefix(content, "\xEF\xBB\xBF");
  }
  return files;
}

SideFiles SideFilesAmong(const std::map<std::string, std::string>& files) {
  SideFiles found;
  for (const auto& [name, content] : files) {
    if (IsSideFile(name)) found[name] = content;
  }
  return found;
}

bool HasTokenizer(const SideFiles& files) {
  return std::ranges::any_of(kSideFiles, [&](const auto& kind) {
    return kind.second && std::ranges::any_of(files, [&](const auto& file) {
             return Matches(kind.first, file.first);
           });
  });
}

absl::Status WriteModelFolder(const fs::path& folder, const StoredTensors& weights,
                              at::ScalarType dtype, const SideFiles& files, int64_t max_file_bytes,
                              const std::string& weights_file) {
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
  absl::Status status =
      WriteFiles(folder, weights, dtype, files, max_file_bytes, weights_file, written);
  if (status.ok()) return status;
  for (const fs::path& path : std::views::reverse(written)) fs::remove(path, error);
  if (created) fs::remove(folder, error);
  return status;
}

}  // namespace tessera
