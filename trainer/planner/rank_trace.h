// Plays one training step of one rank alone: the real Job, on a simulated device and backend.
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

// A part of a step. Times and bytes count from its start.
struct Stretch {
  double seconds = 0;
  std::vector<Interval> intervals;
  Memory at_peak;
  Memory at_end;
};

// The other stages of a pipeline never keep this rank waiting.
struct RankTrace {
  Memory at_rest;
  Stretch before;
  std::map<Action, Stretch> actions;
  Stretch after;
  Launches launches;
  std::set<std::string> assumptions;
};

inline absl::Status TooLarge() {
  return absl::ResourceExhaustedError("It does not fit in a device's memory.");
}

struct Cluster {
  const Hardware& hardware;
  Network network;
  int ranks;
  // If a rank needs more, it stops there with TooLarge.
  std::optional<int64_t> memory_limit;
};

// By micro-batch, the description of the activations that a stage last sent on. A stage is taken to
// get such ones, so the first must play first.
using Handovers = std::map<int, at::Tensor>;

// `look` gets the job before its step.
absl::StatusOr<RankTrace> SimulateRank(const config::Config& config, const Registry& registry,
                                       const Cluster& cluster, int rank, Handovers& handovers,
                                       const std::function<void(const Job&)>& look);

}  // namespace tessera
