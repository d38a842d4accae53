// Opens a saved checkpoint, verifies its checksums and loads it. checkpoints.h does the saving.
//
//   const Checkpoint checkpoint = Checkpoint::Open(world.Everyone(), "run/step-100").value();
//   absl::Status loaded = checkpoint.Load(model.State());
//
// Open, Find and Load are collectives, and return the same outcome on every rank. While a
// Checkpoint from Open or Find lives, no run prunes its folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/large_file.h"
#include "parallel/group.h"
#include "parallel/shard.h"
#include "trainer/checkpoint/rules.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// What a checkpoint stores besides tensors. Only the first rank's notes are saved.
struct CheckpointNotes {
  int64_t step = 0;
  std::map<std::string, int64_t> counters;
  std::map<std::string, std::string> files;  // File contents, by name.
};

struct DamagedCheckpoint {
  std::filesystem::path folder;
  std::string damage;
};

class Checkpoint {
 public:
  // Verifies every byte, dividing that work among the ranks. With `first_rank_reads`, only the
  // first rank touches the files, here and in Load.
  static absl::StatusOr<Checkpoint> Open(const Group& group, const std::filesystem::path& folder,
                                         bool first_rank_reads = false);

  // Opens the newest undamaged checkpoint in `parent`, or the checkpoint of `step`. Returns nullopt
  // if `parent` never had a checkpoint. It is an error if all are damaged, if one cannot be read,
  // or if `parent` has checkpoints but none of `step`.
  static absl::StatusOr<std::optional<Checkpoint>> Find(const Group& group,
                                                        const std::filesystem::path& parent,
                                                        bool first_rank_reads = false,
                                                        std::optional<int64_t> step = {});

  // Fills the tensors of `state` in place. It is an error if a stored tensor is not in `state`, or
  // the other way round, unless a rule skips that tensor.
  absl::Status Load(const Shards& state, const TensorRules& rules = {}) const;

  const std::filesystem::path& folder() const { return stored_.folder; }
  const CheckpointNotes& notes() const { return notes_; }
  const StoredTensors& stored() const { return stored_; }
  // The damaged checkpoints that Find tried, and skipped, before this one.
  const std::vector<DamagedCheckpoint>& passed_over() const { return passed_over_; }

 private:
  friend class Checkpoints;

  Group group_;
  Descriptor borrowed_;  // The first rank's lock against pruning.
  bool first_rank_reads_ = false;
  CheckpointNotes notes_;
  StoredTensors stored_;
  std::vector<DamagedCheckpoint> passed_over_;
};

}  // namespace tessera
