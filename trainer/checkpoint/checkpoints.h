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
// All methods but Confirm and the const ones are collectives of the whole world, and give every
// rank the same outcome. Each folder has one save under way at a time.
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
  // Once a save is complete, deletes all but so many of the newest. 0 keeps all. One that a user
  // has renamed, linked to, made read-only or added a file to always stays.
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
  // Keeps a second run out of the folder. It is an error if the file system's locks do not work.
  bool lock = true;
  // A checkpoint lets older ones be deleted only once Confirm has covered its step.
  bool needs_confirmation = false;
};

// Timed checkpoints only bound the loss from a crash. The newest two are kept, or one if the disk
// is short of room, and they do not count for `keep_last`.
enum class SaveKind : uint8_t { kRequested, kTimed };

class Checkpoints {
 public:
  // Creates the folder. It is an error if another run has it open.
  static absl::StatusOr<Checkpoints> Open(World& world, const std::filesystem::path& folder,
                                          const CheckpointOptions& options = {});

  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) = delete;
  // It completes a save that is under way, though during an exception it waits only a few seconds.
  // If that save is lost, the first rank says so on standard error.
  ~Checkpoints();

  // As Checkpoint::Find. The next save renames those that were passed over, to NAME.damaged-N.
  absl::StatusOr<std::optional<Checkpoint>> Newest();

  // Finds early what would stop a save of such a state, a lack of room included. It is never
  // needed.
  absl::Status Prepare(const Shards& state, const CheckpointNotes& notes = {});

  // Returns when the checkpoint is on the disk. It takes no copy of the state, and never replaces a
  // checkpoint. The folder's `name` is by default "step-N".
  absl::Status Save(const Shards& state, const CheckpointNotes& notes, const std::string& name = "",
                    SaveKind kind = SaveKind::kRequested);

  // The same in the background: it returns once this rank's share is copied, to memory that is kept
  // for the next. Both first Wait for the save before, and return its error.
  absl::Status StartSave(const Shards& state, CheckpointNotes notes, std::string name = "",
                         SaveKind kind = SaveKind::kRequested);

  // The outcome of the started save, once.
  absl::Status Wait();

  // Whether a started save has ended on this rank, and has not been waited for.
  bool has_outcome() const;

  // What StartSave copies on this rank, once a state is prepared.
  int64_t copied_bytes() const;

  // Tells that the state of `step` has proved good. It deletes in the background what that allows.
  void Confirm(int64_t step);

  // For a checkpoint whose weights have proved broken: as NAME.diverged, no run resumes from it.
  absl::Status SetAsideDiverged(const std::string& name);

 private:
  struct Writer;
  struct Background;

  Checkpoints(Group everyone, std::shared_ptr<Writer> writer);

  void StartPruning();

  Group everyone_;
  std::shared_ptr<Writer> writer_;  // The background thread's while there is one.
  std::unique_ptr<Background> background_;
};

}  // namespace tessera
