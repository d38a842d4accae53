// The metadata that the trainer saves in a checkpoint beside the tensors, and the checks on which
// settings a resumed run may change.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/config/merged_config.h"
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
};

inline constexpr const char* kConfigNote = "config.textproto";
inline constexpr const char* kOriginNote = "origin.txt";

// Fills the unset fields of `config` that a resumed run must keep: settings whose default has
// changed, and the model that the run took from init.from.
absl::Status AddResumedFields(MergedConfig& config, const Checkpoint& checkpoint);

// Returns a line for each setting that differs from the checkpoint's. It is an error if a setting
// differs that a resumed run may not change.
absl::StatusOr<std::vector<std::string>> ListChanges(const Checkpoint& checkpoint,
                                                     const MergedConfig& config,
                                                     const Registry& registry);
absl::Status CheckSameData(const Checkpoint& checkpoint, const std::string& identity);

// For `eval` and `export`: returns `config` merged over the model and data of the checkpoint's run.
// It is an error if `config` changes the model.
absl::StatusOr<MergedConfig> OverConfigOf(const Checkpoint& checkpoint, MergedConfig config,
                                          const Registry& registry);

}  // namespace tessera
