// The trainer's commands. Each runs on every rank, and all ranks return the same status.
#pragma once

#include "absl/status/status.h"
#include "trainer/cli/command_line.h"
#include "trainer/cli/invocation.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

// The error is kCancelled if it stopped early, and can be resumed.
absl::Status Train(const Invocation& call);

// The command `eval`. Every rank runs it, and gets the same status.
absl::Status Eval(const Invocation& call);

// Every rank runs it, and gets the same status. The first holds both sides' whole gradients.
absl::Status Verify(const Invocation& call);

// The command `export`. Every rank runs it, and gets the same status.
absl::Status Export(const Invocation& call);

// In this process alone.
absl::Status Plan(const CommandLine& line, MergedConfig config, const Registry& registry);

// `plan --calibrate`, on each rank of a job.
absl::Status PrintCalibration(const Invocation& call);

// The command `check`: holds this machine's kernels and collectives to their references, and
// measures their rates.
absl::Status Check(const Invocation& call);

}  // namespace tessera
