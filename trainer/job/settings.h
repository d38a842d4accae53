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
#include "trainer/job/training_schedule.h"
#include "trainer/optimizer/muon.h"
#include "trainer/optimizer/sharded_optimizer.h"
#include "trainer/optimizer/spike_detector.h"

namespace tessera {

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
  TrainingSchedule::Options schedule;
  std::optional<MuonOptions> muon;
  std::optional<SpikeOptions> spikes;
  double max_sample_grad_norm = 0;
  int64_t max_skipped_steps = 0;
  std::optional<double> max_seconds;
  std::optional<double> peak_flops_per_rank;
  CheckpointSettings checkpoint;
  std::optional<LoraOptions> lora;
  LossOptions loss;
};

}  // namespace tessera
