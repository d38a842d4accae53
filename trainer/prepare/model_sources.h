// Finds the weights that a config or a checkpoint names: in a folder, on the Hub, or as an adapter
// on top of either. The functions are collectives.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "parallel/world.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/run_notes.h"
#include "trainer/registry.h"

namespace tessera {

// Returns the state that a new run starts from. `config` gets a local folder for
// `model.pretrained`, the commit, the model's stored fields, and an adapter's `lora`. If the job
// only `plans`, the state has nothing but the side files.
absl::StatusOr<InitialState> OpenModel(MergedConfig& config, const Registry& registry, World& world,
                                       bool plans);

// If `model.pretrained` names a folder of weights for a run that has a base, returns that as the
// base's place, and clears the field. Otherwise returns "".
std::string TakeMovedBase(const Group& everyone, const RunNotes& notes, MergedConfig& config);

// Returns where to look for the state's base: `moved` unless that is empty. A base from the Hub is
// downloaded again if it is gone.
absl::StatusOr<std::string> FindBase(World& world, const InitialState& initial,
                                     const std::string& moved);

}  // namespace tessera
