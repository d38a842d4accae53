#include "trainer/checkpoint/shelf.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "parallel/status.h"
#include "trainer/base/files.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartial = ".partial";
constexpr const char* kDamaged = ".damaged-";
constexpr const char* kLock = ".lock";

absl::Status Failure(std::string_view verb, const fs::path& path, const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("Cannot ", verb, " ", path.string(), ": ", error.message(), "."));
}

absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    TESSERA_RETURN_IF_ERROR(Failure("read", folder, error));
  }
  return names;
}

// One that cannot be listed may well be a checkpoint.
bool HoldsCheckpoint(const fs::path& folder) {
  const absl::StatusOr<std::vector<std::string>> names = NamesIn(folder);
  return !names.ok() || std::ranges::any_of(*names, [](const std::string& name) {
    return name == kManifestFile || name.starts_with(kNotesPrefix) ||
           (name.ends_with(kTensorsSuffix) && !name.starts_with("model"));
  });
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  TESSERA_RETURN_IF_ERROR(Failure("rename", from, error));
  return SyncToDisk(to.parent_path());
}

absl::Status Delete(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return Failure("delete", path, error);
}

absl::StatusOr<Descriptor> Lock(const fs::path& folder) {
  Descriptor lock(open((folder / kLock).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() < 0) return BadInput(DescribeFileError("write", folder / kLock));
  // A run that was killed a moment ago may not have let go yet.
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  // Any other error is from a file system without locks, which must not stop a run.
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (absl::Now() > deadline) {
      return BadInput("Another run is using ", folder.string(),
                      ". Stop it, or use another folder.");
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  return lock;
}

void Sort(std::vector<Shelved>& shelved) {
  std::ranges::sort(shelved, std::greater(), [](const Shelved& entry) {
    return std::tuple(entry.step.value_or(std::numeric_limits<int64_t>::max()), !entry.renamed,
                      entry.name);
  });
}

}  // namespace

absl::StatusOr<std::vector<Shelved>> ListShelf(const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
  std::vector<Shelved> shelved;
  for (const std::string& name : names) {
    if (name.ends_with(kPartial) || !HoldsCheckpoint(folder / name)) continue;
    shelved.push_back({.name = name, .set_aside = absl::StrContains(name, kDamaged)});
    const absl::StatusOr<Manifest> manifest =
        Manifest::Parse(Manifest::ReadText(folder / name).value_or(""), folder / name);
    if (!manifest.ok()) continue;
    shelved.back().step = manifest->step;
    shelved.back().renamed = manifest->name != name;
  }
  Sort(shelved);
  return shelved;
}

bool IsCheckpointName(const std::string& name) {
  constexpr size_t kLongest = 200;
  const auto is_printable_ascii = [](char letter) { return letter >= ' ' && letter <= '~'; };
  return IsPlainFileName(name) && name.size() <= kLongest &&
         std::ranges::all_of(name, is_printable_ascii) && name != kLock &&
         !name.ends_with(kPartial) && !absl::StrContains(name, kDamaged);
}

Descriptor Borrow(const fs::path& checkpoint) {
  Descriptor manifest(
      open((checkpoint / kManifestFile).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  flock(manifest.get(), LOCK_SH);
  return manifest;
}

bool Shelf::IsVisible(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kLock, error);
}

absl::StatusOr<Shelf> Shelf::Take(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return BadInput(Failure("create the folder", folder, error).message());
  // Its own name must be on the disk too. A parent that we may not read is none that we made.
  std::ignore = SyncToDisk(folder / "..");
  std::ignore = SyncToDisk(folder / "../..");
  Shelf shelf;
  shelf.folder_ = folder;
  TESSERA_ASSIGN_OR_RETURN(shelf.lock_, Lock(folder));
  TESSERA_ASSIGN_OR_RETURN(shelf.shelved_, ListShelf(folder));
  return shelf;
}

fs::path Shelf::Partial(const fs::path& checkpoint) { return checkpoint.string() + kPartial; }

absl::Status Shelf::SetAside(const std::string& name) {
  std::erase_if(shelved_, [&](const Shelved& entry) { return entry.name == name; });
  std::error_code error;
  if (!fs::exists(folder_ / name, error)) return absl::OkStatus();  // The user has cleared it away.
  for (int number = 1;; ++number) {
    const fs::path aside = folder_ / absl::StrCat(name, kDamaged, number);
    if (!fs::exists(aside, error)) return Rename(folder_ / name, aside);
  }
}

absl::Status Shelf::Begin(const std::string& name) const {
  if (!IsCheckpointName(name)) return BadInput("A checkpoint cannot be named \"", name, "\".");
  std::error_code error;
  if (fs::exists(folder_ / name, error) &&
      !(fs::is_directory(folder_ / name, error) && fs::is_empty(folder_ / name, error))) {
    return BadInput((folder_ / name).string(), " exists already, and is not replaced.");
  }
  TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder_));
  for (const std::string& other : names) {
    if (!other.ends_with(kPartial) || !fs::is_directory(folder_ / other, error)) continue;
    const absl::Status deleted = Delete(folder_ / other);
    if (other == name + kPartial) TESSERA_RETURN_IF_ERROR(deleted);
  }
  fs::create_directory(Partial(folder_ / name), error);
  return Failure("create the folder", Partial(folder_ / name), error);
}

absl::Status Shelf::Commit(const std::string& name, int64_t step) {
  TESSERA_RETURN_IF_ERROR(SyncToDisk(Partial(folder_ / name)));
  TESSERA_RETURN_IF_ERROR(Rename(Partial(folder_ / name), folder_ / name));
  shelved_.push_back({name, step});
  Sort(shelved_);
  return absl::OkStatus();
}

void Shelf::Abandon(const std::string& name) const {
  std::ignore = Delete(Partial(folder_ / name));
}

absl::Status Shelf::Prune(int64_t step, int64_t keep_last, int64_t keep_every_steps) {
  std::vector<std::string> old;
  for (int64_t seen = 0; const Shelved& entry : shelved_) {
    std::error_code error;
    if (!entry.step || entry.renamed || !fs::exists(folder_ / entry.name, error) ||
        *entry.step > step) {
      continue;
    }
    const bool is_milestone = keep_every_steps > 0 && *entry.step % keep_every_steps == 0;
    if (++seen > keep_last && *entry.step < step && !is_milestone) old.push_back(entry.name);
  }
  for (const std::string& name : old) {
    const Descriptor manifest(open((folder_ / name / kManifestFile).c_str(), O_RDWR | O_CLOEXEC));
    if (flock(manifest.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) continue;
    std::erase_if(shelved_, [&](const Shelved& entry) { return entry.name == name; });
    TESSERA_RETURN_IF_ERROR(Rename(folder_ / name, Partial(folder_ / name)));
    Abandon(name);
  }
  return absl::OkStatus();
}

}  // namespace tessera
