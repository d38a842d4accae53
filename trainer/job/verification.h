// The two checks of the command `verify`. Each takes a few steps, and compares the loss and every
// parameter's whole gradient. Its error names those that differ.
//
// Both are collectives, and give every rank the same status. The first rank holds the whole model.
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
  std::function<void(const std::string&)> say;  // Gets the progress, on the first rank.

  // In float64, where a layout may change nothing but the last bits: `config` against one rank, or
  // against `other` on the same ranks. `on_start` gets the first of the two jobs.
  absl::Status CheckLayout(const MergedConfig& config, const std::optional<MergedConfig>& other,
                           const std::function<absl::Status(const Job&)>& on_start) const;

  // `config` as it is, with its dtypes, fp8 and kernels, against float64 on one rank. Both sides
  // take each step from the same weights, and send each token to the same experts.
  absl::Status CheckPrecision(const MergedConfig& config) const;
};

}  // namespace tessera
