#include "trainer/checkpoint/directory.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/checkpoint/folder_lock.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/markers.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartial = ".partial";
constexpr const char* kDamaged = ".damaged-";
constexpr int64_t kKeptTimed = 2;

// A folder that cannot be listed may well be a checkpoint, so it counts as one. The file names of
// manifests and notes prove nothing, because other programs use them too.
bool HoldsCheckpoint(const fs::path& folder) {
  const absl::StatusOr<FolderEntries> entries = ListFolder(folder);
  const auto has_tensors = [](const fs::path& file) {
    return IsCheckpointFile(file.filename()) && file.extension() == ".safetensors";
  };
  return !entries.ok() || std::ranges::any_of(*entries, has_tensors) || Manifest::IsIn(folder);
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  TESSERA_RETURN_IF_ERROR(FileError("rename", from, error));
  return SyncToDisk(to.parent_path());
}

// Deletes a partial checkpoint, but refuses if the folder holds anything that no save wrote.
absl::Status DeletePartial(const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(const FolderEntries entries, ListFolder(folder));
  std::error_code error;
  const bool has_other_manifest =
      !ReadStart(folder / kManifestFile).value_or("").empty() && !Manifest::IsIn(folder);
  if (fs::is_directory(fs::symlink_status(folder, error)) && !has_other_manifest &&
      std::ranges::all_of(entries,
                          [](const fs::path& file) { return IsCheckpointFile(file.filename()); })) {
    fs::remove_all(folder, error);
    return FileError("delete", folder, error);
  }
  if (!Exists(folder)) return absl::OkStatus();
  return BadInput(folder.string(), " is in the way, and holds what no save has written.");
}

void Sort(std::vector<CheckpointEntry>& entries) {
  std::ranges::sort(entries, std::greater(), [](const CheckpointEntry& entry) {
    return std::tuple(entry.step.value_or(std::numeric_limits<int64_t>::max()), !entry.renamed,
                      entry.name);
  });
}

}  // namespace

absl::StatusOr<std::vector<CheckpointEntry>> ListCheckpoints(const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(const FolderEntries paths, ListFolder(folder));
  std::vector<CheckpointEntry> entries;
  for (const fs::path& path : paths) {
    const std::string name = path.filename();
    if (name.ends_with(kPartial) || name.ends_with(kDivergedSuffix) || !HoldsCheckpoint(path)) {
      continue;
    }
    entries.push_back({.name = name, .set_aside = absl::StrContains(name, kDamaged)});
    const absl::StatusOr<Manifest> manifest =
        Manifest::Parse(Manifest::ReadText(path).value_or(""), path);
    if (!manifest.ok()) continue;
    entries.back().step = manifest->step;
    entries.back().is_timed = manifest->is_timed;
    entries.back().renamed = manifest->name != name;
  }
  Sort(entries);
  return entries;
}

bool IsCheckpointName(const std::string& name) {
  constexpr size_t kMaxLength = 200;
  const auto is_printable_ascii = [](char letter) { return letter >= ' ' && letter <= '~'; };
  return IsPlainFileName(name) && name.size() <= kMaxLength &&
         std::ranges::all_of(name, is_printable_ascii) && name != kLockFile &&
         !name.ends_with(kPartial) && !name.ends_with(kDivergedSuffix) &&
         !absl::StrContains(name, kDamaged);
}

// Some file systems report a capacity of 0, which means unknown.
bool LacksDiskSpace(const fs::path& folder, int64_t bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  return !error && space.capacity > 0 && std::cmp_less(space.available, bytes);
}

bool IsInTheWay(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(fs::symlink_status(path, error))) return Exists(path);
  return !fs::is_empty(path, error) && !HoldsCheckpoint(path);
}

Descriptor LockAgainstPruning(const fs::path& checkpoint) {
  Descriptor manifest(
      open((checkpoint / kManifestFile).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  flock(manifest.get(), LOCK_SH);
  return manifest;
}

absl::StatusOr<CheckpointDirectory> CheckpointDirectory::Take(const fs::path& folder, bool locks) {
  CheckpointDirectory directory;
  directory.folder_ = folder;
  directory.locks_ = locks;
  TESSERA_RETURN_IF_ERROR(directory.Claim());
  TESSERA_ASSIGN_OR_RETURN(directory.checkpoints_, ListCheckpoints(folder));
  return directory;
}

absl::Status CheckpointDirectory::Claim() {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) return BadInput(FileError("create the folder", folder_, error).message());
  // Make the folder's own directory entry durable too. Errors are ignored: a parent that we may not
  // read is not one that we just created.
  std::ignore = SyncToDisk(folder_ / "..");
  std::ignore = SyncToDisk(folder_ / "../..");
  if (!locks_) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(lock_, LockFolder(folder_));
  return absl::OkStatus();
}

fs::path CheckpointDirectory::Partial(const fs::path& checkpoint) {
  return checkpoint.string() + kPartial;
}

absl::Status CheckpointDirectory::SetAsideDamaged(const std::string& name) {
  Forget(name);
  if (!Exists(folder_ / name)) return absl::OkStatus();  // The user has cleared it away.
  for (int number = 1;; ++number) {
    const fs::path aside = folder_ / absl::StrCat(name, kDamaged, number);
    if (!Exists(aside)) return Rename(folder_ / name, aside);
  }
}

absl::Status CheckpointDirectory::SetAsideDiverged(const std::string& name) {
  // If NAME.diverged exists, delete this checkpoint instead. Otherwise each restart of a run that
  // diverges again would leave one more behind.
  const fs::path aside = folder_ / (name + kDivergedSuffix);
  if (!Exists(folder_ / name) || (Exists(aside) && Remove(name))) return absl::OkStatus();
  Forget(name);
  return Rename(folder_ / name, aside);
}

absl::Status CheckpointDirectory::Begin(const std::string& name) {
  if (!IsCheckpointName(name)) return BadInput("A checkpoint cannot be named \"", name, "\".");
  reserve_ = Descriptor();
  if (!Exists(locks_ ? folder_ / kLockFile : folder_)) TESSERA_RETURN_IF_ERROR(Claim());
  std::error_code error;
  if (Exists(folder_ / name) &&
      !(fs::is_directory(folder_ / name, error) && fs::is_empty(folder_ / name, error))) {
    return BadInput((folder_ / name).string(), " exists already, and is not replaced.");
  }
  TESSERA_RETURN_IF_ERROR(DeletePartial(Partial(folder_ / name)));
  TESSERA_ASSIGN_OR_RETURN(const FolderEntries entries, ListFolder(folder_));
  for (const fs::path& other : entries) {
    if (other.extension() == kPartial) std::ignore = DeletePartial(other);
  }
  fs::create_directory(Partial(folder_ / name), error);
  return FileError("create the folder", Partial(folder_ / name), error);
}

absl::Status CheckpointDirectory::Commit(const CheckpointEntry& checkpoint) {
  const fs::path folder = folder_ / checkpoint.name;
  TESSERA_RETURN_IF_ERROR(SyncToDisk(Partial(folder)));
  TESSERA_RETURN_IF_ERROR(Rename(Partial(folder), folder));
  Forget(checkpoint.name);
  checkpoints_.push_back(checkpoint);
  Sort(checkpoints_);
  return absl::OkStatus();
}

void CheckpointDirectory::Abandon(const std::string& name) const {
  std::ignore = DeletePartial(Partial(folder_ / name));
}

void CheckpointDirectory::Reserve(int64_t bytes) {
  constexpr int64_t kLogBytes = int64_t{1} << 30;  // More than is logged between two saves.
  constexpr int64_t kSlackBytes = 1 << 16;         // For files that end within a block.
  if (!LacksDiskSpace(folder_, bytes + kLogBytes) || HasSpare(std::numeric_limits<int64_t>::max()))
    return;
  reserve_ = Descriptor(open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  if (fallocate(reserve_.get(), 0, 0, bytes + kSlackBytes) != 0) reserve_ = Descriptor();
}

void CheckpointDirectory::Prune(int64_t good_step, int64_t keep_last, int64_t keep_every_steps) {
  const std::vector<CheckpointEntry> good = UpTo(good_step);
  std::optional<Markers> marks;
  int64_t timed = 0;
  int64_t others = 0;
  for (const CheckpointEntry& entry : good) {
    const bool is_old =
        entry.is_timed ? ++timed > kKeptTimed : keep_last > 0 && ++others > keep_last;
    const bool is_milestone = keep_every_steps > 0 && entry.step.value() % keep_every_steps == 0;
    if (!is_old || is_milestone || entry.step == good[0].step) continue;
    if (!marks) marks.emplace(folder_);
    if (!marks->Has(folder_ / entry.name)) Remove(entry.name);
  }
}

bool CheckpointDirectory::DropSpare(int64_t good_step) {
  return std::ranges::any_of(Spares(good_step),
                             [this](const std::string& name) { return Remove(name); });
}

std::vector<CheckpointEntry> CheckpointDirectory::UpTo(int64_t step) const {
  std::vector<CheckpointEntry> own = checkpoints_;
  std::erase_if(own, [&](const CheckpointEntry& entry) {
    return !entry.step || entry.renamed || *entry.step > step || !Exists(folder_ / entry.name);
  });
  return own;
}

// Returns the names of the spare timed checkpoints (see HasSpare), oldest first.
std::vector<std::string> CheckpointDirectory::Spares(int64_t good_step) const {
  const std::vector<CheckpointEntry> good = UpTo(good_step);
  std::vector<std::string> spares;
  for (size_t i = good.size(); i-- > 1;) {
    if (good[i].is_timed && !Markers(folder_).Has(folder_ / good[i].name)) {
      spares.push_back(good[i].name);
    }
  }
  return spares;
}

bool CheckpointDirectory::Remove(const std::string& name) {
  const Descriptor manifest(open((folder_ / name / kManifestFile).c_str(), O_RDWR | O_CLOEXEC));
  if (flock(manifest.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  if (!Rename(folder_ / name, Partial(folder_ / name)).ok()) return false;
  Abandon(name);
  Forget(name);
  return true;
}

void CheckpointDirectory::Forget(const std::string& name) {
  std::erase_if(checkpoints_, [&](const CheckpointEntry& entry) { return entry.name == name; });
}

}  // namespace tessera
