#include "trainer/checkpoint/markers.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/files.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

bool IsLinkOrReadOnly(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  return fs::is_symlink(status) ||
         (status.permissions() & fs::perms::owner_write) == fs::perms::none;
}

}  // namespace

Markers::Markers(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> places = {folder, folder / "..", folder / "../..", "."};
  for (const fs::directory_entry& entry : ListFolder(folder / "..").value_or(FolderEntries())) {
    if (entry.is_directory(error) && !entry.is_symlink(error)) places.push_back(entry);
  }
  for (const fs::path& place : places) {
    for (const fs::directory_entry& entry : ListFolder(place).value_or(FolderEntries())) {
      if (!entry.is_symlink(error)) continue;
      const fs::path target = fs::canonical(entry, error);
      linked_.insert({target, target.parent_path()});
    }
  }
  for (const fs::directory_entry& entry : ListFolder(folder).value_or(FolderEntries())) {
    // Another checkpoint, or what is left of one, does not count as a tag file.
    if (entry.path().extension() == ".partial" || Exists(entry.path() / kManifestFile) ||
        absl::StrContains(entry.path().extension().string(), ".damaged-"))
      continue;
    const std::string name = entry.path().filename();
    for (size_t end = 1; end < name.size(); ++end) {
      if (!absl::ascii_isalnum(name[end])) tagged_.insert(name.substr(0, end));
    }
  }
}

bool Markers::Has(const fs::path& checkpoint) const {
  std::error_code error;
  if (linked_.contains(fs::canonical(checkpoint, error)) ||
      tagged_.contains(checkpoint.filename()) || IsLinkOrReadOnly(checkpoint)) {
    return true;
  }
  const absl::StatusOr<Manifest> manifest =
      Manifest::Parse(Manifest::ReadText(checkpoint).value_or(""), checkpoint);
  const absl::StatusOr<FolderEntries> entries = ListFolder(checkpoint);
  if (!manifest.ok() || !entries.ok()) return true;  // Someone has modified it.
  return std::ranges::any_of(*entries, [&](const fs::path& file) {
    return (file.filename() != kManifestFile && !manifest->files.contains(file.filename())) ||
           IsLinkOrReadOnly(file);
  });
}

}  // namespace tessera
