#include "trainer/report/settings_record.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <ostream>
#include <system_error>

#include "absl/strings/numbers.h"
#include "base/files.h"
#include "base/name_patterns.h"
#include "parallel/status.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.textproto";

fs::path FileOf(int64_t step) {
  return fs::path(kSettingsFolder) / absl::StrCat("from-step-", step, ".textproto");
}

std::string TextOf(const fs::path& file) {
  constexpr int64_t kMaxBytes = 1 << 30;
  return ReadStart(file) ? ReadFileWhole(file, kMaxBytes).value_or("") : "";
}

// The recorded configs, by their first step.
std::map<int64_t, std::string> ReadAll(const fs::path& folder) {
  std::map<int64_t, std::string> texts;
  for (const fs::path& file : ListFolder(folder / kSettingsFolder).value_or(FolderEntries())) {
    const std::string name = file.filename();
    const auto parts = Match("from-step-*.textproto", name);
    if (int64_t step = 0;
        parts && absl::SimpleAtoi(parts->at(0), &step) && FileOf(step).filename() == name) {
      texts[step] = TextOf(file);
    }
  }
  return texts;
}

absl::Status WriteText(const fs::path& file, const std::string& text) {
  TESSERA_RETURN_IF_ERROR(CreateFolder(file.parent_path()));
  return WriteFileWhole(file, [&](std::ostream& stream) { stream << text; });
}

}  // namespace

bool SettingsRecord::HasUsersConfig() const {
  if (!Exists(folder / kConfig)) return false;
  const std::string text = TextOf(folder / kConfig);
  const auto is_same = [&](const auto& entry) { return entry.second == text; };
  return text.empty() || (text != resumed_config && std::ranges::none_of(ReadAll(folder), is_same));
}

std::vector<fs::path> SettingsRecord::Files() const {
  std::vector<fs::path> files;
  if (Exists(folder / kConfig) && !HasUsersConfig()) files.emplace_back(kConfig);
  for (const auto& [step, text] : ReadAll(folder)) files.push_back(FileOf(step));
  return files;
}

// The order of the writes keeps config.textproto a copy of a recorded config, whenever the process
// is killed.
absl::Status SettingsRecord::Write(const std::string& config) const {
  const bool writes_config = !HasUsersConfig();
  std::error_code error;
  if (writes_config) fs::remove(folder / kConfig, error);
  std::map<int64_t, std::string> texts = ReadAll(folder);
  for (; !texts.empty() && texts.rbegin()->first > steps_done;
       texts.erase(std::prev(texts.end()))) {
    fs::remove(folder / FileOf(texts.rbegin()->first), error);
  }
  // If a run is resumed without its settings folder, only the config of the checkpoint's step is
  // known.
  if (texts.empty() && !resumed_config.empty()) {
    texts[steps_done] = resumed_config;
    TESSERA_RETURN_IF_ERROR(WriteText(folder / FileOf(steps_done), resumed_config));
  }
  if (texts.empty() || texts.rbegin()->second != config) {
    TESSERA_RETURN_IF_ERROR(WriteText(folder / FileOf(steps_done + 1), config));
  }
  return writes_config ? WriteText(folder / kConfig, config) : absl::OkStatus();
}

}  // namespace tessera
