// The folder that holds a run's checkpoints, as the one rank that changes it sees it.
//
// A checkpoint is written as NAME.partial and renamed when all of it is on the disk, and it is
// renamed back before it is deleted. So a folder with another name is either complete or was
// damaged later.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/large_file.h"

namespace tessera {

// What the name of a checkpoint ends with once its weights have proved broken.
inline constexpr const char* kDivergedSuffix = ".diverged";

struct CheckpointEntry {
  std::string name;
  std::optional<int64_t> step;  // Unknown if its manifest cannot be read.
  bool is_timed = false;
  bool renamed = false;    // By a user, who then means to keep it.
  bool set_aside = false;  // By us, as damaged.
};

// Newest first, after those of unknown step. Folders that hold no checkpoint are left out, and so
// are those that have diverged.
absl::StatusOr<std::vector<CheckpointEntry>> ListCheckpoints(const std::filesystem::path& folder);

// Whether a checkpoint may be so named.
bool IsCheckpointName(const std::string& name);

// Whether the disk is known to have less room.
bool LacksRoom(const std::filesystem::path& folder, int64_t bytes);

// Whether a path is taken by anything but a checkpoint or an empty folder.
bool IsInTheWay(const std::filesystem::path& path);

// While a copy of the result lives, no run prunes the checkpoint.
Descriptor Borrow(const std::filesystem::path& checkpoint);

class CheckpointDirectory {
 public:
  // Creates the folder. With `locks`, no other can take it for as long as a copy of this lives.
  static absl::StatusOr<CheckpointDirectory> Take(const std::filesystem::path& folder, bool locks);

  static std::filesystem::path Partial(const std::filesystem::path& checkpoint);

  // Rename a checkpoint to NAME.damaged-N, or to NAME.diverged.
  absl::Status SetAsideDamaged(const std::string& name);
  absl::Status SetAsideDiverged(const std::string& name);

  // Creates the partial folder, and gives it its name or deletes it. Begin first clears away what
  // an interrupted save or deletion left, and takes the folder anew if it has been deleted.
  absl::Status Begin(const std::string& name);
  absl::Status Commit(const CheckpointEntry& checkpoint);
  void Abandon(const std::string& name) const;

  // Holds room until the next Begin, if the disk may soon lack it and the file system can. No name
  // leads to that room, so a killed run leaves nothing behind.
  void Reserve(int64_t bytes);

  // Of the checkpoints up to `good_step`, keeps the newest two timed ones and the newest
  // `keep_last` others, or all for 0. It also keeps the multiples of `keep_every_steps`, and any
  // that is marked or borrowed. What cannot be deleted stays behind, perhaps as a partial folder.
  void Prune(int64_t good_step, int64_t keep_last, int64_t keep_every_steps);

  // A timed checkpoint is spare if there is a newer checkpoint up to `good_step`. Dropping one, the
  // oldest, makes room for a save.
  bool HasSpare(int64_t good_step) const { return !Spares(good_step).empty(); }
  bool DropSpare(int64_t good_step);

 private:
  absl::Status Claim();
  // Our own up to that step that are still there, newest first.
  std::vector<CheckpointEntry> UpTo(int64_t step) const;
  std::vector<std::string> Spares(int64_t good_step) const;
  // Returns whether it is gone. One that is borrowed stays.
  bool Remove(const std::string& name);
  void Forget(const std::string& name);

  std::filesystem::path folder_;
  bool locks_ = true;
  Descriptor lock_;
  Descriptor reserve_;
  std::vector<CheckpointEntry> shelved_;
};

}  // namespace tessera
