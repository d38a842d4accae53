// For each of a model's stages: its pipeline rank, the parameters that FSDP all-gathers for it, and
// whether its activations are recomputed or offloaded.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "autograd/recompute.h"
#include "models/model.h"
#include "trainer/pipeline/partition.h"

namespace tessera {

// The lists are of patterns, in which * stands for any text.
struct StageOptions {
  int64_t recompute_every = 0;  // Recomputes every N-th block, from the first. 0 means none.
  std::vector<std::string> recomputed;  // More stages to recompute.
  RecomputeMode mode;
  bool offload_blocks = false;
  // The stages that are FSDP units of their own. By default all are.
  std::optional<std::vector<std::string>> wrapped;
  std::vector<std::string> unsharded;  // Modules or parameters.
  PipelineOptions pipeline;
};

struct StagePlan {
  // It is an error if an option matches nothing in the model.
  static absl::StatusOr<StagePlan> Create(Model& model, const StageOptions& options = {},
                                          int pipeline_degree = 1);

  struct Entry {
    Stage stage;
    // The stage's parameters, and those of this rank's unwrapped stages, which stay gathered.
    std::vector<at::Tensor> gathered;
    std::optional<RecomputeMode> recompute;
    bool offload = false;
  };

  std::vector<Entry> entries;
  Partition partition;
  std::set<std::string> unsharded;  // The names of the parameters that are not sharded.
};

}  // namespace tessera
