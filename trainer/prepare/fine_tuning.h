// Chooses the settings that a fine-tuning job leaves unset, in place of the schema's defaults,
// which suit the demo. docs/fine_tuning.md lists the rules.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/world.h"
#include "trainer/planner/hardware.h"
#include "trainer/prepare/tokenized_data.h"
#include "trainer/registry.h"

namespace tessera {

// Whether the job starts from stored weights, and has LoRA, DPO, a hub id or files to tokenize. It
// looks at this process's files.
bool IsFineTuning(const config::Config& config);

// The machines that a job runs on, or is planned for.
struct Machines {
  static absl::StatusOr<Machines> Of(const World& world);
  static Machines Planned(const Hardware& hardware, int ranks);

  Hardware hardware;  // Only its kind of device matters.
  int ranks = 1;
  bool has_fast_bfloat16 = false;
  std::function<bool(int64_t bytes)> fits;  // Whether a rank has room for that many in tensors.
};

// Both return only fields that `config` leaves unset.

// The settings that change the result, and that a resumed run therefore keeps. Except for the
// dtype, they depend on no machine and no layout.
absl::StatusOr<config::Config> ChooseRecipe(const config::Config& config, const Registry& registry,
                                            const DataSummary& data, const Machines& machines);

// A micro-batch and, if need be, recomputation with which the planner finds that the job fits.
config::Config ChooseMemorySettings(const config::Config& config, const Registry& registry,
                                    const Machines& machines);

}  // namespace tessera
