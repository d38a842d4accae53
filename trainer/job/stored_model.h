// Finds the stored weights at a path, and the config of the model that they belong to. Both
// functions are collectives.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

// `path` may be a checkpoint, a run's folder, or its checkpoint directory. Among several
// checkpoints it takes that of `step`, or else the newest undamaged one. Returns nullopt if there
// is none.
absl::StatusOr<std::optional<Checkpoint>> FindCheckpointAt(const Group& group,
                                                           const std::filesystem::path& path,
                                                           bool first_rank_reads,
                                                           std::optional<int64_t> step = {});

// Fills the unset fields of the config's `model` from the config stored with the weights of
// `init.from`, or else of `model.pretrained`. It reads no weights.
absl::Status AddStoredModelFields(MergedConfig& config, const Registry& registry,
                                  const Group& group);

}  // namespace tessera
