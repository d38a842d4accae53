// The two checks of the command `verify`. Each takes a few steps, and compares the loss and every
// parameter's unsharded gradient. An error names the tensors that differ.
//
// Both are collectives, and return the same status on every rank. The first rank holds the whole
// model.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/world.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/job.h"

namespace tessera {

struct Verifier {
  World& world;
  const Registry& registry;
  std::function<absl::StatusOr<Job>(const MergedConfig&, World&)> make_job;
  std::function<void(const std::string&)> say;  // Receives progress messages, on the first rank.

  // Compares `config` with one rank or, if given, with `other` on the same ranks. Both sides run in
  // float64, where a layout may change only the last bits. `on_start` receives the job of `config`
  // before the first step.
  absl::Status CheckLayout(const MergedConfig& config, const std::optional<MergedConfig>& other,
                           const std::function<absl::Status(const Job&)>& on_start) const;

  // Compares `config`, with its own dtypes, fp8 and kernels, with float64 on one rank. Both sides
  // take each step from the same weights, and send each token to the same experts.
  absl::Status CheckPrecision(const MergedConfig& config) const;
};

}  // namespace tessera
