// Where each of a model's stages runs, how it is gathered, and how its activations are kept.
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
  int64_t recompute_every = 0;          // Of the blocks, from the first. 0 means none.
  std::vector<std::string> recomputed;  // More stages.
  RecomputeMode mode;
  bool offload_blocks = false;
  // The stages that are units of their own, if not all.
  std::optional<std::vector<std::string>> wrapped;
  std::vector<std::string> unsharded;  // Modules or parameters.
  PipelineOptions pipeline;
};

struct StagePlan {
  // It is an error if an option chooses nothing.
  static absl::StatusOr<StagePlan> Create(Model& model, const StageOptions& options = {},
                                          int pipeline_degree = 1);

  struct Entry {
    Stage stage;
    std::vector<at::Tensor> gathered;  // Its parameters, and any that are whole all along.
    std::optional<RecomputeMode> recompute;
    bool offload = false;
  };

  std::vector<Entry> entries;
  Partition partition;
  std::set<std::string> unsharded;  // Parameters.
};

}  // namespace tessera
