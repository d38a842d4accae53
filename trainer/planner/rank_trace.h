// Simulates one training step of a single rank, by running the real Job on a simulated device and
// backend, and records its times and memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/network.h"
#include "parallel/timeline.h"
#include "trainer/job/job.h"
#include "trainer/pipeline/schedule.h"
#include "trainer/planner/hardware.h"
#include "trainer/planner/simulated_device.h"
#include "trainer/registry.h"

namespace tessera {

// A segment of a step, such as one pipeline action. Times and memory are relative to its start.
struct TraceSegment {
  double seconds = 0;
  std::vector<Interval> intervals;
  Memory at_peak;
  Memory at_end;
  TimeSpent spent;
};

// One rank's step, cut at its pipeline actions. It is recorded as if the other pipeline stages
// never kept the rank waiting: PipelineSimulation adds those waits.
struct RankTrace {
  Memory at_rest;
  TraceSegment before;
  std::map<Action, TraceSegment> actions;
  TraceSegment after;
  Launches launches;
  std::set<std::string> assumptions;
};

inline absl::Status TooLarge() {
  return absl::ResourceExhaustedError("It does not fit in a device's memory.");
}

struct Cluster {
  const Hardware& hardware;
  Network network;
  // If a rank needs more than the memory limit, its simulation stops with TooLarge.
  SimulatedDevice::Options options;
};

// By micro-batch, the shapes and dtypes of the activations that a pipeline stage last sent. The
// next stage to be simulated is assumed to receive the same, so the first stage must be simulated
// first.
using ActivationShapes = std::map<int, at::Tensor>;

// Simulates `rank`. `look` is called with the job before its step. Returns kUnimplemented if the
// model has an op that cannot be simulated.
absl::StatusOr<RankTrace> SimulateRank(const config::Config& config, const Registry& registry,
                                       const Cluster& cluster, int rank,
                                       ActivationShapes& handovers,
                                       const std::function<void(const Job&)>& look);

}  // namespace tessera
