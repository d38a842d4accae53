// What the trainer keeps in a checkpoint beside the tensors, and what a later start may change.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/config/merged_config.h"
#include "trainer/hugging_face/folder.h"

namespace tessera {

struct RunNotes {
  static absl::StatusOr<RunNotes> Of(const Checkpoint& checkpoint);
  CheckpointNotes ToNotes() const;

  int64_t step = 0;
  int64_t position = 0;
  config::Config config;
  std::string data;  // The training source's Identity.
  SideFiles side_files;
  int64_t skipped_in_a_row = 0;
};

// Errors that list how the run differs from that of the checkpoint.
absl::Status CheckResumable(const Checkpoint& checkpoint, const MergedConfig& config);
absl::Status CheckSameData(const Checkpoint& checkpoint, const std::string& identity);

// For a command that only uses the checkpoint: `config` over the model and data of its run. It is
// an error if that changes the model.
absl::StatusOr<MergedConfig> OverConfigOf(const Checkpoint& checkpoint, MergedConfig config);

}  // namespace tessera
