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
// All methods except Confirm and the const ones are collectives over the whole world, and return
// the same outcome on every rank. Only one save is in flight at a time in each folder.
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
  // After each complete save, deletes all but the newest `keep_last` checkpoints. 0 keeps all. A
  // checkpoint that a user has renamed, linked to, made read-only or added a file to is always
  // kept.
  int64_t keep_last = 0;
  // Checkpoints whose step is a multiple of this are never deleted.
  int64_t keep_every_steps = 0;
  // If true, the first rank writes a single file of whole tensors. Otherwise each rank writes its
  // own file, and the ranks must share a file system.
  bool one_file = false;
  // Only the first rank reads the checkpoint that Newest finds, and it sends the others their
  // shards.
  bool first_rank_reads = false;
  // Rules to apply when saving. Their patterns match the tensor names in the state.
  TensorRules rules;
  // Keeps a second run out of the folder. It is an error if the file system's locks do not work.
  bool lock = true;
  // If true, a new checkpoint causes older ones to be pruned only once Confirm has been called with
  // its step or a later one.
  bool needs_confirmation = false;
};

// Timed checkpoints exist only to bound the work that a crash loses. The newest two are kept, or
// one if the disk is short of space, and they do not count towards `keep_last`.
enum class SaveKind : uint8_t { kRequested, kTimed };

class Checkpoints {
 public:
  // Creates the folder. It is an error if another run has it open.
  static absl::StatusOr<Checkpoints> Open(World& world, const std::filesystem::path& folder,
                                          const CheckpointOptions& options = {});

  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) = delete;
  // Waits for a save in flight, though only for a few seconds while an exception unwinds the stack.
  // If that save is lost, the first rank says so on standard error.
  ~Checkpoints();

  // Opens the newest undamaged checkpoint, as Checkpoint::Find does. The next save renames any
  // damaged checkpoints that were skipped to NAME.damaged-N.
  absl::StatusOr<std::optional<Checkpoint>> Newest();

  // Does a dry run, to detect early what would make a save of this state fail, such as a lack of
  // disk space. Calling it is optional: Save and StartSave do so themselves.
  absl::Status Prepare(const Shards& state, const CheckpointNotes& notes = {});

  // Saves synchronously: returns when the checkpoint is on disk. It does not copy the state, and
  // never replaces an existing checkpoint. `name` is the checkpoint's folder, by default "step-N".
  absl::Status Save(const Shards& state, const CheckpointNotes& notes, const std::string& name = "",
                    SaveKind kind = SaveKind::kRequested);

  // Saves in the background: returns once this rank's share is copied to host buffers, which later
  // saves reuse. Save and StartSave both first Wait for the previous save, and return its error.
  absl::Status StartSave(const Shards& state, CheckpointNotes notes, std::string name = "",
                         SaveKind kind = SaveKind::kRequested);

  // Blocks until the background save ends, and returns its status. An error is returned only once.
  absl::Status Wait();

  // Whether a background save has ended on this rank, and Wait has not been called since.
  bool has_outcome() const;

  // About how many bytes StartSave copies on this rank. Valid after Prepare or a save.
  int64_t copied_bytes() const;

  // Declares that the state of `step` has proved good, and prunes in the background the older
  // checkpoints that are then no longer needed. See `needs_confirmation`.
  void Confirm(int64_t step);

  // Renames a checkpoint whose weights have proved broken to NAME.diverged, so that no run resumes
  // from it.
  absl::Status SetAsideDiverged(const std::string& name);

 private:
  struct Writer;
  struct Background;

  Checkpoints(Group everyone, std::shared_ptr<Writer> writer);

  void StartPruning();

  Group everyone_;
  std::shared_ptr<Writer> writer_;  // Shared with the background thread while a save runs.
  std::unique_ptr<Background> background_;
};

}  // namespace tessera
