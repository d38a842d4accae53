// Predicts the memory, traffic and step time of a config on a cluster, from one process with no GPU
// and no data. It simulates one rank of each pipeline stage (rank_trace.h), and then replays their
// traces in the order of the pipeline schedule (pipeline_simulation.h).
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "parallel/timeline.h"
#include "trainer/planner/hardware.h"
#include "trainer/planner/pipeline_simulation.h"
#include "trainer/registry.h"

namespace tessera {

struct PlanRequest {
  int ranks = 1;
  // The rank to report on. By default, the first rank of the pipeline stage that needs the most
  // memory.
  std::optional<int> as_rank;
  // If a step has more micro-batches than this, only three or four are simulated, and the last but
  // one stands for those that are left out.
  int64_t max_micro_batches = 16;
  // If set, the prediction has no intervals, and fails with absl::ResourceExhaustedError as soon as
  // a rank needs more bytes than this.
  std::optional<int64_t> memory_limit;
  double expert_spread = 0;  // See Simulation::expert_spread.
};

struct Prediction {
  static absl::StatusOr<Prediction> Of(const config::Config& config, const Registry& registry,
                                       const Hardware& hardware, const PlanRequest& request);

  const Memory& memory() const { return peaks[stage]; }
  bool fits() const { return peak_bytes <= bytes_for_tensors; }
  double exposed_seconds() const;
  // What the reported rank's step consists of, in seconds, the largest part first.
  std::vector<std::pair<std::string, double>> Breakdown() const;

  Layout layout;
  std::string description;  // Of the layout.
  std::string precision;
  int64_t parameters = 0;
  int64_t checkpoint_bytes = 0;
  int64_t micro_batches = 0;
  int64_t bytes_for_tensors = 0;
  int64_t peak_bytes = 0;  // Of the rank that needs the most.

  // The rank that is reported on, and its figures.
  int rank = 0;
  int stage = 0;
  std::vector<Memory> peaks;               // By stage of its pipeline.
  std::map<std::string, Traffic> traffic;  // By group.
  TimeSpent spent;
  std::optional<Launches> launches;  // In one step. Set only if all micro-batches were simulated.

  double step_seconds = 0;
  std::optional<double> run_seconds;  // Of all steps. Unset if that depends on the data's size.
  double bubble = 0;
  double tokens_per_second = 0;  // Of the whole job.
  std::optional<double> mfu;

  // The timelines, by rank, of one rank of each pipeline stage. Only that of `rank` has the
  // intervals nested in the actions.
  std::map<int, std::vector<Interval>> intervals;
  std::set<std::string> assumptions;
};

}  // namespace tessera
