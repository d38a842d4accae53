// The metadata that the trainer saves in a checkpoint beside the tensors, and the checks on which
// settings a resumed run may change.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/base_weights.h"
#include "trainer/job/run_phase.h"
#include "trainer/registry.h"

namespace tessera {

struct RunNotes {
  // Reads a checkpoint's notes. Where a default has changed since the checkpoint was written, the
  // returned config states the old value explicitly.
  static absl::StatusOr<RunNotes> Of(const Checkpoint& checkpoint);
  CheckpointNotes ToNotes() const;

  int64_t step = 0;
  int64_t position = 0;
  config::Config config;
  std::string data;  // The training source's Identity.
  SideFiles side_files;
  int64_t skipped_in_a_row = 0;
  std::string data_hashes;           // As DataHashes writes them.
  bool has_former_defaults = false;  // Whether the run began under config version 1.
  // The absolute path of the folder that the side files and the first weights came from, or empty.
  std::string origin;
  std::optional<Base> base;
  std::string reference_margins;  // As ReferenceMargins writes them.
  std::string choices;  // A textproto of the settings that the trainer chose, and a resume keeps.
  int64_t tokens = 0;   // Seen so far, with padding.
  RunPhase phase;
};

inline constexpr const char* kConfigNote = "config.textproto";
inline constexpr const char* kOriginNote = "origin.txt";

// Fills the unset fields of `config` that a resumed run must keep: settings whose default has
// changed, and those that the trainer chose. If TakesStoredModel, also the model, and if the config
// names a phase, all.
absl::Status AddResumedFields(MergedConfig& config, const Checkpoint& checkpoint,
                              const Registry& registry);

// How a run goes on from a checkpoint.
enum class Sequel : uint8_t { kSamePhase, kNewPhase, kBranch };

// Returns the phase that starts at the checkpoint. It is an error if the run has been through one
// of that name.
absl::StatusOr<RunPhase> PhaseAfter(const RunNotes& notes, const std::string& name);

// Whether a resumed run takes the model's fields from its checkpoint, and needs no config.json.
bool TakesStoredModel(const config::Config& config, const RunNotes& notes);

// Returns a line for each setting that differs from the checkpoint's. It is an error if a setting
// differs that a resumed run may not change.
absl::StatusOr<std::vector<std::string>> ListChanges(const Checkpoint& checkpoint,
                                                     const config::Config& config,
                                                     const Registry& registry, Sequel sequel);
absl::Status CheckSameData(const Checkpoint& checkpoint, const std::string& identity);

// For the commands that only use a checkpoint: returns `config` merged over the model, loss and
// data of the checkpoint's run. It is an error if `config` changes the model.
absl::StatusOr<MergedConfig> OverConfigOf(const Checkpoint& checkpoint, MergedConfig config,
                                          const Registry& registry);

}  // namespace tessera
