// The context of a command on one rank, and the setup steps that the commands share.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/world.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/cli/command_line.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/job.h"
#include "trainer/job/run_context.h"
#include "trainer/prepare/prepared.h"
#include "trainer/registry.h"
#include "trainer/report/console.h"

namespace tessera {

struct Invocation : RunContext {
  const CommandLine& line;

  // Creates the folder, and starts each rank's log in it. A collective.
  absl::Status LogInto(const std::string& folder, const std::string& command = "") const;

  // Returns the checkpoint in --out that --step or --best names, or else the newest undamaged one.
  // It is an error if there is none. A collective.
  absl::StatusOr<Checkpoint> FindCheckpoint() const;

  void ReportPassedOver(const Checkpoint& checkpoint) const;

  // Prepares a job that only uses weights: those of FindCheckpoint if there is an --out, and
  // otherwise the config's. A collective.
  struct Loaded {
    std::optional<Checkpoint> checkpoint;
    Prepared prepared;
  };
  absl::StatusOr<Loaded> Load(Job::Purpose purpose) const;

  // Prints the layout, the model, its weights and the data, and then `more`.
  void Introduce(const Job& job, const Facts& more = {}) const;
};

// Job::Create, with errors that name the config's file and line. It also checks that all ranks see
// the same data.
absl::StatusOr<Job> CreateJob(const MergedConfig& config, const Registry& registry, World& world,
                              const InitialState& initial,
                              Job::Purpose purpose = Job::Purpose::kTrain);

}  // namespace tessera
