// Converts `parallelism`, `recompute` and `fp8` into the options of the data-parallel engine, the
// layers and the stages. Composer's fields in `parallelism.fsdp` feed into all three.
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
