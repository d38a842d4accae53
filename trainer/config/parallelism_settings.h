// Resolves `parallelism`, `recompute` and `fp8` into plain structs. Composer's `parallelism.fsdp`
// overlaps with all of them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "trainer/data_parallel/options.h"
#include "trainer/placement/layer_plan.h"
#include "trainer/placement/stage_plan.h"

namespace tessera {

struct LayoutSettings {
  static absl::StatusOr<LayoutSettings> From(const config::Parallelism& parallelism);

  // Its errors name the fields that the config has used.
  absl::StatusOr<Layout> Create(int world_size, int hosts) const;

  LayoutOptions options;
  std::vector<std::pair<std::string, std::string>> spellings;
};

absl::StatusOr<DataParallelOptions> EngineOptionsFrom(const config::Config& config);
absl::StatusOr<LayerPlan> LayerPlanFrom(const config::Config& config);
absl::StatusOr<StageOptions> StageOptionsFrom(const config::Config& config);

}  // namespace tessera
