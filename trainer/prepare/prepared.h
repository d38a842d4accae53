// Turns a config as the user gave it into one that a Job can run: with local folders for hub ids,
// token files for text, and a fine-tuning job's unset settings chosen.
//
// The functions are collectives. They start Python only for a hub id, or for files to tokenize.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/format.h"
#include "parallel/world.h"
#include "trainer/checkpoint/checkpoint.h"
#include "trainer/config/merged_config.h"
#include "trainer/job/job.h"
#include "trainer/prepare/fine_tuning.h"

namespace tessera {

struct Prepared {
  // For a job that starts from the config's weights. For `planned` machines, no weights are fetched
  // or opened.
  static absl::StatusOr<Prepared> NewRun(const MergedConfig& config, const Registry& registry,
                                         World& world, Job::Purpose purpose,
                                         const std::optional<Machines>& planned = {});

  // For a job that resumes from one of its run's checkpoints or, for another purpose, only uses its
  // weights. A job that `branches` starts a phase from a checkpoint of another run.
  static absl::StatusOr<Prepared> OwnRun(const Checkpoint& checkpoint, MergedConfig config,
                                         const Registry& registry, World& world,
                                         Job::Purpose purpose, bool branches = false);

  // The config for the run's record, which names the model and the data as the user did.
  config::Config Recorded() const;

  MergedConfig config;
  config::Config given;
  InitialState initial;
  std::string choices;  // See RunNotes.
  Facts facts;          // For the start of the output.
  bool has_chats = false;
};

}  // namespace tessera
