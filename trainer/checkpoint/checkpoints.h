// Saves a run's state in a folder of checkpoints, which any layout and number of ranks can load.
//
//   Checkpoints checkpoints = Checkpoints::Open(world, "run", {.keep_last = 2}).value();
//   const std::optional<Checkpoint> newest = checkpoints.Newest().value();
//   if (newest) TESSERA_RETURN_IF_ERROR(newest->Load(model.State()));
//   for (int64_t step = newest ? newest->notes().step + 1 : 1; step <= 1000; ++step) {
//     ...
//     if (step % 100 == 0) TESSERA_RETURN_IF_ERROR(checkpoints.StartSave(model.State(), {step}));
//   }
//   TESSERA_RETURN_IF_ERROR(checkpoints.Wait());
//
// All methods but `has_outcome` are collectives of the whole world, and give every rank the same
// outcome. Each folder has one save under way at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/shard.h"
#include "parallel/world.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {

struct CheckpointOptions {
  // Once a save is complete, deletes all but so many of the newest. 0 keeps all.
  int64_t keep_last = 0;
  // The multiples of this step are never deleted.
  int64_t keep_every_steps = 0;
  // The first rank writes one file of whole tensors. Otherwise each writes one, and they must share
  // a file system.
  bool one_file = false;
  // The first rank alone reads what Newest finds.
  bool first_rank_reads = false;
  // For saving, by the names in the state.
  TensorRules rules;
};

class Checkpoints {
 public:
  // Creates the folder. It is an error if another run has it open.
  static absl::StatusOr<Checkpoints> Open(World& world, const std::filesystem::path& folder,
                                          const CheckpointOptions& options = {});

  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) = delete;
  ~Checkpoints();  // It does not wait: a save that is under way counts only if it completes.

  // As Checkpoint::Find. The next save renames those that were passed over, to NAME.damaged-N.
  absl::StatusOr<std::optional<Checkpoint>> Newest();

  // Finds early what would stop any save of such a state. It is never needed.
  absl::Status Prepare(const Shards& state);

  // Returns when the checkpoint is on the disk. It takes no copy of the state, and never replaces a
  // checkpoint. The folder's `name` is by default "step-N".
  absl::Status Save(const Shards& state, const CheckpointNotes& notes, std::string name = "");

  // The same in the background: it returns once this rank's share is copied, to memory that is kept
  // for the next. Both first Wait for the save before, and return its error.
  absl::Status StartSave(const Shards& state, CheckpointNotes notes, std::string name = "");

  // The outcome of the started save, once. Call it before the program ends.
  absl::Status Wait();

  // Whether a started save has ended on this rank, and has not been waited for.
  bool has_outcome() const;

 private:
  struct Writer;
  struct Background;

  Checkpoints(Group everyone, std::shared_ptr<Writer> writer);

  Group everyone_;
  std::shared_ptr<Writer> writer_;  // The background thread's while there is one.
  std::unique_ptr<Background> background_;
};

}  // namespace tessera
