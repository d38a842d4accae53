// `plan --search`: finds the fastest layout, micro-batch size and recomputation that fit in memory.
//
// Every mesh of pipeline, tensor and expert degrees is tried with FSDP, which takes the least
// memory. The finalists are the meshes that would be the fastest if FSDP's collectives cost no
// time. They are then tried with context or axial parallelism, and with replicas.
#pragma once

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
  // It is an error if the config is bad whatever the layout. It uses all cores.
  static absl::StatusOr<Search> Run(const MergedConfig& config, const Registry& registry,
                                    const Hardware& hardware, int ranks);

  struct Found {
    Candidate candidate;
    Prediction prediction;
  };

  std::vector<Found> found;                                 // The fastest first.
  std::map<std::string, std::vector<std::string>> dropped;  // The rejected candidates, by reason.
};

}  // namespace tessera
