// What a job starts from: the seed alone, stored weights, or a checkpoint of its own run.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/checkpoint/load.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/base_weights.h"
#include "trainer/job/reference_margins.h"
#include "trainer/job/run_phase.h"
#include "trainer/registry.h"

namespace tessera {

struct InitialState {
  // The state that `init` and `model.pretrained` describe. A collective.
  static absl::StatusOr<InitialState> OfNewRun(const MergedConfig& config, const Registry& registry,
                                               const Group& group);

  // Makes a resuming job the first of a new phase, whose optimizer may have other state.
  void StartPhase(RunPhase next);

  // The state in one of the run's own checkpoints. Unless `resumes`, the optimizer's state is left
  // out.
  static absl::StatusOr<InitialState> OfOwnRun(const Checkpoint& checkpoint,
                                               const config::Config& config, bool resumes);

  // Opens the base of a checkpoint at `path`, checks its content, and records the new place. A
  // collective.
  absl::StatusOr<StoredTensors> OpenBase(const std::string& path, const config::Model& model,
                                         const Registry& registry, const Group& group);
  // Like OpenBase, and adds the tensors that the checkpoint leaves out to `stored`.
  absl::Status AddBase(const std::string& path, const config::Model& model,
                       const Registry& registry, const Group& group);

  std::optional<StoredTensors> stored;
  LoadOptions options;
  SideFiles side_files;
  bool resumes = false;
  int64_t steps_done = 0;
  int64_t position = 0;
  int64_t skipped_in_a_row = 0;
  RunPhase phase;
  bool starts_phase = false;  // Whether that phase begins with this job.

  std::string description;
  // The prefix and the suffix of an error in loading.
  std::string field;
  std::string_view hint;

  // Another run's checkpoint. While it is held here, that run does not delete it.
  std::optional<Checkpoint> borrowed;

  std::string origin;  // See RunNotes.

  std::optional<Base> base;           // Set if the run freezes stored weights.
  std::set<std::string> from_base;    // If the base is left out, the tensors that it supplies.
  bool has_trained_adapters = false;  // Whether a new run goes on with adapters.
  std::string reference_margins;
  OnProgress on_reference_progress;  // Optional. It follows the computation of those margins.
};

// Whether the checkpoint or the model's folder at `path` comes with a tokenizer. No collective.
bool HasTokenizerAt(const std::string& path);

}  // namespace tessera
