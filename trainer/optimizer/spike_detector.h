// Finds the steps whose loss or gradient norm is far above those of the steps before. It works on
// the device, and never makes the host wait. A copy is a snapshot.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "parallel/shard.h"

namespace tessera {

struct SpikeOptions {
  int64_t window = 128;
  double deviations = 6;
};

// `readings` are [2], in float64: a step's loss and gradient norm.
class SpikeDetector {
 public:
  static constexpr const char* kStateName = "optimizer/recent_steps";

  SpikeDetector(const SpikeOptions& options, at::Device device);

  at::Tensor IsSpike(const at::Tensor& readings) const;  // A bool scalar.

  // A spike is added like any other step, so that a lasting change is soon accepted.
  void Add(const at::Tensor& readings);

  Shard State() const { return Shard::Whole(kStateName, recent_); }

 private:
  SpikeOptions options_;
  at::Tensor recent_;  // [window, 3], oldest first: the readings and 1, or zeros for no step.
};

}  // namespace tessera
