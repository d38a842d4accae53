// The checks before the first step: that the job fits in memory, that its data has targets, and
// that its GPU kernels are right.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/format.h"
#include "models/model.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/batch_source.h"
#include "trainer/job/optimizer_choice.h"
#include "trainer/job/settings.h"

namespace tessera {

// On a CPU, it is an error if the weights and optimizer state exceed the hosts' memory.
// `optimizers` is empty in a job that only evaluates.
absl::Status CheckModelFits(const Model& model, const OptimizerChoice& optimizers,
                            const Settings& settings, const World& world);

// It is an error if a global batch exceeds the hosts' memory. `shapes` is a batch of no samples.
absl::Status CheckBatchFits(const Batch& shapes, int64_t global_size, const World& world);

// Whether this host has `bytes` more memory available, within the limits of this process's cgroups.
bool HasFreeMemory(int64_t bytes);

// It is an error if a source, or a part of a mixture, has no target for any primary term of the
// loss. `train` may be null.
absl::Status CheckTargets(const Model& model, const BatchSource* train,
                          const std::vector<const BatchSource*>& validation);

// On a GPU, checks each fast op that the model will use on this data against its reference, and
// returns lines that describe the outcome: see SelectForms. `train` may be null. A
// collective.
absl::StatusOr<Facts> CheckKernels(World& world, const Settings& settings, const Layout& layout,
                                   const Model& model, const BatchSource* train,
                                   const std::vector<const BatchSource*>& validation);

}  // namespace tessera
