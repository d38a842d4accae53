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
#include "trainer/base/large_file.h"

namespace tessera {

struct Shelved {
  std::string name;
  std::optional<int64_t> step;  // Unknown if its manifest cannot be read.
  bool renamed = false;         // By a user, who then means to keep it.
  bool set_aside = false;       // By us, as damaged.
};

// Newest first, after those of unknown step. Folders that hold no checkpoint are left out.
absl::StatusOr<std::vector<Shelved>> ListShelf(const std::filesystem::path& folder);

// Whether a checkpoint may be so named.
bool IsCheckpointName(const std::string& name);

// While a copy of the result lives, no run prunes the checkpoint.
Descriptor Borrow(const std::filesystem::path& checkpoint);

class Shelf {
 public:
  // Creates the folder and locks it for as long as a copy of this lives, or the process.
  static absl::StatusOr<Shelf> Take(const std::filesystem::path& folder);

  static std::filesystem::path Partial(const std::filesystem::path& checkpoint);

  // Renames a damaged checkpoint to NAME.damaged-N.
  absl::Status SetAside(const std::string& name);

  // Whether this rank sees a folder that the first has taken.
  static bool IsVisible(const std::filesystem::path& folder);

  // Creates the partial folder, and gives it its name or deletes it. Begin first clears away what
  // an interrupted save or deletion left.
  absl::Status Begin(const std::string& name) const;
  absl::Status Commit(const std::string& name, int64_t step);
  void Abandon(const std::string& name) const;

  // Of the checkpoints up to `step`, keeps the last few, the multiples of `keep_every_steps` and
  // those that are borrowed. What cannot be deleted stays behind as a partial folder.
  absl::Status Prune(int64_t step, int64_t keep_last, int64_t keep_every_steps);

 private:
  std::filesystem::path folder_;
  Descriptor lock_;
  std::vector<Shelved> shelved_;
};

}  // namespace tessera
