// The first half of creating a Job, in which a user's mistakes show.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "trainer/job/job.h"

namespace tessera {

// The parts of a job whose creation can fail through a user's mistake. Creating them allocates no
// weights.
struct Job::Parts {
  static absl::StatusOr<Parts> Create(const config::Config& config, const Registry& registry,
                                      World& world, Purpose purpose, const InitialState& initial);
  absl::Status OpenData(const config::Config& config, const Registry& registry, const World& world,
                        Purpose purpose, const InitialState& initial);

  Settings settings;
  Layout layout;
  std::shared_ptr<Model> model;
  OptimizerChoice optimizers;  // Empty in a job that only evaluates.
  std::unique_ptr<BatchSource> train;
  Validation::Sources validation;
  RunPhase phase;
  TrainingSchedule schedule;
  StagePlan plan;
  std::optional<double> flops_per_token;
  bool may_capture = false;
  Facts kernels;
};

int64_t CountElements(const Model& model, bool only_trainable);

// Tessera's layers do not use libtorch's generators, but plain torch::nn layers do.
void SeedLibtorch(uint64_t seed, at::Device device);

}  // namespace tessera
