// What a job starts from: the seed alone, stored weights, or a checkpoint of its own run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/checkpoint/load.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

struct InitialState {
  // From `init` and `model.pretrained`. A collective.
  static absl::StatusOr<InitialState> OfNewRun(const MergedConfig& config, const Registry& registry,
                                               const Group& group);

  // Unless it `resumes`, it takes just the weights.
  static absl::StatusOr<InitialState> OfOwnRun(const Checkpoint& checkpoint,
                                               const config::Config& config, bool resumes);

  std::optional<StoredTensors> stored;
  LoadOptions options;
  SideFiles side_files;
  bool resumes = false;
  int64_t steps_done = 0;
  int64_t position = 0;
  int64_t skipped_in_a_row = 0;

  std::string description;
  // What goes before and after an error in loading.
  std::string field;
  std::string_view hint;

  std::optional<Checkpoint> borrowed;  // Another run's, which does not delete it meanwhile.
};

}  // namespace tessera
