// Decides which GPU each rank of a job uses, if any. It is arithmetic only, and the same on all
// ranks.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "parallel/host.h"
#include "parallel/world_options.h"

namespace tessera {

struct DevicePlan {
  std::vector<int> gpus;  // By rank, as that rank numbers them. Empty on CPUs.
  bool nccl = false;      // If not, GPU tensors travel through the host.
};

// `hosts` is by rank. The n-th rank of a host takes the n-th GPU that it sees, counting round.
absl::StatusOr<DevicePlan> PlanDevices(const std::vector<Host>& hosts, const WorldOptions& options);

}  // namespace tessera
