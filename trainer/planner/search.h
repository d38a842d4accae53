// `plan --search`: finds the fastest layout, micro-batch size and recomputation that fit in memory.
//
// Meshes of pipeline, expert and tensor degrees are tried with FSDP, which takes the least
// memory. The finalists are the meshes that would be the fastest if FSDP's collectives cost no
// time. They are then tried with context or axial parallelism, with replicas, and with other
// pipeline schedules and a ring.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/config/merged_config.h"
#include "trainer/planner/candidate.h"
#include "trainer/planner/hardware.h"
#include "trainer/planner/prediction.h"
#include "trainer/registry.h"

namespace tessera {

struct Search {
  // It is an error if the config is bad whatever the layout. It uses all cores. `progress` is told
  // of each candidate, by one thread at a time.
  using Progress = std::function<void(int tried, const Candidate&)>;
  static absl::StatusOr<Search> Run(const MergedConfig& config, const Registry& registry,
                                    const Hardware& hardware, const PlanRequest& request,
                                    const Progress& progress = nullptr);

  struct Found {
    Candidate candidate;
    Prediction prediction;
  };

  // Up to `count` of `found`, in their order: the fastest of each kind of layout, and then of
  // further meshes.
  std::vector<const Found*> Selection(size_t count) const;

  std::vector<Found> found;                                 // The fastest first.
  std::map<std::string, std::vector<std::string>> dropped;  // The rejected candidates, by reason.
};

}  // namespace tessera
