// Validates a config, and converts it to the plain options structs that the libraries take.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "autograd/ops/ops.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/loader.h"
#include "trainer/data_parallel/options.h"
#include "trainer/job/checkpoint_settings.h"
#include "trainer/job/layout_settings.h"
#include "trainer/job/parallelism_settings.h"
#include "trainer/job/trainable.h"
#include "trainer/optimizer/schedule.h"
#include "trainer/optimizer/sharded_optimizer.h"

namespace tessera {

inline constexpr int64_t kMaxSteps = 1'000'000'000;

struct Settings {
  // Checks everything that does not depend on the model, the data or the number of ranks.
  static absl::StatusOr<Settings> From(const config::Config& config);

  WorldOptions world;
  LayoutSettings layout;
  DataParallelOptions engine;
  bool sequence_parallel = true;
  Kernels kernels = Kernels::kFast;
  LayerPlan layers;
  StageOptions stages;
  BatchOptions batch;
  UpdateOptions update;
  Schedule schedule;
  int64_t max_skipped_steps = 0;
  std::optional<double> epochs;  // If set, the data decides the schedule's last step.
  std::optional<double> max_seconds;
  std::optional<double> peak_flops_per_rank;
  CheckpointSettings checkpoint;
  std::optional<LoraOptions> lora;
  std::optional<double> dpo_beta;
};

}  // namespace tessera
