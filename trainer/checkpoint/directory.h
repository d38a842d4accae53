// The directory that holds a run's checkpoints: listing, atomic commits and pruning. Only the first
// rank modifies it, and nothing here is a collective.
//
// A checkpoint is written as NAME.partial and renamed to NAME once all of it is on disk. It is
// renamed back to NAME.partial before it is deleted. So a checkpoint without that suffix is either
// complete or was damaged later.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/large_file.h"

namespace tessera {

// The suffix that a checkpoint's name gets once its weights have proved broken.
inline constexpr const char* kDivergedSuffix = ".diverged";

struct CheckpointEntry {
  std::string name;
  std::optional<int64_t> step;  // Unknown if its manifest cannot be read.
  bool is_timed = false;
  bool renamed = false;    // A user renamed it, which means that it is to be kept.
  bool set_aside = false;  // It was found damaged, and renamed to NAME.damaged-N.
};

// Lists the checkpoints in `folder`: first any whose step is unknown, then the rest, newest first.
// Leaves out partial and diverged checkpoints, and folders that hold no checkpoint.
absl::StatusOr<std::vector<CheckpointEntry>> ListCheckpoints(const std::filesystem::path& folder);

// Whether `name` is a valid name for a checkpoint's folder.
bool IsCheckpointName(const std::string& name);

// Whether the disk of `folder` is known to have less than `bytes` free.
bool LacksDiskSpace(const std::filesystem::path& folder, int64_t bytes);

// Whether a path is taken by anything but a checkpoint or an empty folder.
bool IsInTheWay(const std::filesystem::path& path);

// Takes a shared lock on the checkpoint's manifest. While a copy of the returned descriptor lives,
// no run prunes the checkpoint.
Descriptor LockAgainstPruning(const std::filesystem::path& checkpoint);

class CheckpointDirectory {
 public:
  // Creates the folder if necessary. With `locks`, no other run can take the folder for as long as
  // a copy of the returned object lives.
  static absl::StatusOr<CheckpointDirectory> Take(const std::filesystem::path& folder, bool locks);

  // Returns the path that `checkpoint` has while it is being written or deleted.
  static std::filesystem::path Partial(const std::filesystem::path& checkpoint);

  // Rename a checkpoint to NAME.damaged-N, or to NAME.diverged.
  absl::Status SetAsideDamaged(const std::string& name);
  absl::Status SetAsideDiverged(const std::string& name);

  // The phases of a save. Begin creates NAME.partial, Commit renames it to NAME, and Abandon
  // deletes it. Begin first removes what an interrupted save or deletion left behind, and creates
  // and locks the directory again if it has been deleted.
  absl::Status Begin(const std::string& name);
  absl::Status Commit(const CheckpointEntry& checkpoint);
  void Abandon(const std::string& name) const;

  // Reserves disk space until the next Begin, if the disk may soon run short and the file system
  // supports it. The space is held by an unnamed file, so a killed run leaves nothing behind.
  void Reserve(int64_t bytes);

  // Deletes old checkpoints among those up to `good_step`. Keeps the newest two timed ones, and the
  // newest `keep_last` of the others (all, for 0). Also keeps steps that are multiples of
  // `keep_every_steps`, checkpoints that a user has marked (markers.h), and those locked by Borrow.
  // A checkpoint that cannot be deleted stays behind, perhaps as a partial folder.
  void Prune(int64_t good_step, int64_t keep_last, int64_t keep_every_steps);

  // A timed checkpoint is spare if there is a newer checkpoint up to `good_step`. DropSpare deletes
  // the oldest spare to make room for a save, and returns whether it deleted one.
  bool HasSpare(int64_t good_step) const { return !Spares(good_step).empty(); }
  bool DropSpare(int64_t good_step);

 private:
  absl::Status Claim();
  // Returns the checkpoints up to `step` that still exist and were not renamed, newest first.
  std::vector<CheckpointEntry> UpTo(int64_t step) const;
  std::vector<std::string> Spares(int64_t good_step) const;
  // Deletes a checkpoint unless Borrow has locked it. Returns whether it is gone.
  bool Remove(const std::string& name);
  void Forget(const std::string& name);

  std::filesystem::path folder_;
  bool locks_ = true;
  Descriptor lock_;
  Descriptor reserve_;
  std::vector<CheckpointEntry> checkpoints_;
};

}  // namespace tessera
