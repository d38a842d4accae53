// Decides which GPU each rank of a job uses, if any. It is a pure function of its arguments, so all
// ranks reach the same decision.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "parallel/host.h"
#include "parallel/world_options.h"

namespace tessera {

struct DevicePlan {
  std::vector<int> gpus;  // Each rank's local CUDA device index. Empty for a job on CPUs.
  bool nccl = false;      // If false, GPU tensors are staged through the host.
};

// `hosts` is indexed by rank. The n-th rank on a host takes the n-th GPU that it sees, wrapping
// around if there are more ranks than GPUs. A rank that seems alone on its host, as it does in a
// container of its own, goes by its local rank.
absl::StatusOr<DevicePlan> PlanDevices(const std::vector<Host>& hosts, const WorldOptions& options);

}  // namespace tessera
