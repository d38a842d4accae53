// Refuses what no layout could hold in the hosts' memory, before the kernel kills a rank for it.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "models/model.h"
#include "parallel/world.h"

namespace tessera {

absl::Status CheckModelFits(const Model& model, const World& world, bool trains);

// `shapes` is a batch of no samples.
absl::Status CheckBatchFits(const Batch& shapes, int64_t global_size, const World& world);

// Whether this host could give so many more bytes, within the limits of this process's cgroups.
bool HasFreeMemory(int64_t bytes);

}  // namespace tessera
