// Finds stored weights by a path, and the settings of the model that they belong to. The functions
// are collectives.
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

// `path` may be a checkpoint, the folder of a run, or its folder of checkpoints. Of several, it
// takes the newest good one, or that of `step`. Nothing if there is none.
absl::StatusOr<std::optional<Checkpoint>> FindCheckpointAt(const Group& group,
                                                           const std::filesystem::path& path,
                                                           bool first_rank_reads,
                                                           std::optional<int64_t> step = {});

// Gives `model` the fields that it leaves out: those stored with the weights of `init.from`, or
// else those of `model.pretrained`. It reads no weights.
absl::Status AddStoredModelFields(MergedConfig& config, const Registry& registry,
                                  const Group& group);

}  // namespace tessera
