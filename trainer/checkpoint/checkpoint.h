// A complete checkpoint whose checksums hold. checkpoints.h writes them.
//
//   const Checkpoint checkpoint = Checkpoint::Open(world.Everyone(), "run/step-100").value();
//   absl::Status loaded = checkpoint.Load(model.State());
//
// Open, Find and Load are collectives, and give every rank the same outcome. No run deletes a
// checkpoint that they have opened while the object lives.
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

// What a checkpoint holds beside tensors. It is the first rank's that is saved.
struct CheckpointNotes {
  int64_t step = 0;
  std::map<std::string, int64_t> counters;
  std::map<std::string, std::string> files;  // Their contents, by name.
};

struct DamagedCheckpoint {
  std::filesystem::path folder;
  std::string damage;
};

class Checkpoint {
 public:
  // The ranks share in checking every byte. With `first_rank_reads`, no other touches a file, here
  // or in Load.
  static absl::StatusOr<Checkpoint> Open(const Group& group, const std::filesystem::path& folder,
                                         bool first_rank_reads = false);

  // The newest good checkpoint among those in `parent`, or that of `step`. Nothing if there never
  // was one, and an error if all are damaged or if one cannot be read.
  static absl::StatusOr<std::optional<Checkpoint>> Find(const Group& group,
                                                        const std::filesystem::path& parent,
                                                        bool first_rank_reads = false,
                                                        std::optional<int64_t> step = {});

  // It is an error if the state lacks a stored tensor or has another, unless a rule skips that.
  absl::Status Load(const Shards& state, const TensorRules& rules = {}) const;

  const std::filesystem::path& folder() const { return stored_.folder; }
  const CheckpointNotes& notes() const { return notes_; }
  const StoredTensors& stored() const { return stored_; }
  // Those that Find tried first.
  const std::vector<DamagedCheckpoint>& passed_over() const { return passed_over_; }

 private:
  friend class Checkpoints;

  Group group_;
  Descriptor borrowed_;  // On the first rank.
  bool first_rank_reads_ = false;
  CheckpointNotes notes_;
  StoredTensors stored_;
  std::vector<DamagedCheckpoint> passed_over_;
};

}  // namespace tessera
