// The checks before the first step: that the job fits in memory, that its data has targets, and
// that its GPU kernels are right.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/format.h"
#include "models/model.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/batch_source.h"
#include "trainer/job/settings.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

// `optimizer` is null in a job that only evaluates.
absl::Status CheckModelFits(const Model& model, const Optimizer* optimizer, const World& world);

// `shapes` is a batch of no samples.
absl::Status CheckBatchFits(const Batch& shapes, int64_t global_size, const World& world);

// Whether this host could give so many more bytes, within the limits of this process's cgroups.
bool HasFreeMemory(int64_t bytes);

// It is an error if a source, or a part of a mixture, has no target for any primary term of the
// loss. Either source may be null.
absl::Status CheckTargets(const Model& model, const BatchSource* train,
                          const BatchSource* validation);

// On a GPU, holds each fast op that the model will use on this data to its reference, and gives
// lines on the outcome: see SettleForms. Either source may be null. It is a collective.
absl::StatusOr<Facts> CheckKernels(World& world, const Settings& settings, const Layout& layout,
                                   const Model& model, const BatchSource* train,
                                   const BatchSource* validation);

}  // namespace tessera
