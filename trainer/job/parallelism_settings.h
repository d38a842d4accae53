// Resolves `parallelism`, `recompute` and `fp8` into how the engine, the layers and the stages run
// on a layout. Composer's `parallelism.fsdp` overlaps with all of them.
#pragma once

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/data_parallel/options.h"
#include "trainer/job/layer_plan.h"
#include "trainer/job/stage_plan.h"

namespace tessera {

absl::StatusOr<DataParallelOptions> EngineOptionsFrom(const config::Config& config);
absl::StatusOr<LayerPlan> LayerPlanFrom(const config::Config& config);
absl::StatusOr<StageOptions> StageOptionsFrom(const config::Config& config);

}  // namespace tessera
