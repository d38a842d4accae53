// The part of a config that is about checkpoints, as plain structs.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {

struct CheckpointSettings {
  static absl::StatusOr<CheckpointSettings> From(const config::Config& config);

  // Whether `every_steps` or `keep_every_steps` asks for a checkpoint after `step`.
  bool IsDue(int64_t step) const;
  // The seconds between timed saves, given that the last save stalled training for `stall_seconds`.
  // 0 means no timed saves.
  double IntervalAfter(double stall_seconds) const;
  std::string NameFor(int64_t epoch, int64_t step) const;

  bool enabled = true;
  bool background = true;
  std::optional<double> every_seconds;
  int64_t every_steps = 0;
  int64_t keep_best = 0;
  std::string name_template;
  CheckpointOptions options;
};

at::ScalarType DtypeFrom(config::Dtype dtype);
TensorRules RulesFrom(const config::TensorRules& planner);

}  // namespace tessera
