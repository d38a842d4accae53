// The trainer's commands. Except for Plan, each runs on every rank, and all ranks return the same
// status.
#pragma once

#include "absl/status/status.h"
#include "trainer/cli/command_line.h"
#include "trainer/cli/invocation.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

// `train`. Returns kCancelled if the run stopped early and can be resumed.
absl::Status Train(const Invocation& call);

// `eval`: prints the validation loss of a checkpoint, or of the config's weights.
absl::Status Eval(const Invocation& call);

// `verify`: compares the gradients of two jobs. The first rank holds both jobs' unsharded
// gradients.
absl::Status Verify(const Invocation& call);

// `export`: writes a checkpoint as a folder in the model's own format.
absl::Status Export(const Invocation& call);

// `generate`: prints what a checkpoint, or the config's weights, add to a prompt.
absl::Status Generate(const Invocation& call);

// `predict`: writes what a checkpoint, or the config's weights, predict for the files of --input.
absl::Status Predict(const Invocation& call);

// `plan`: predicts memory, traffic and time. It runs in this process alone, and starts no ranks.
absl::Status Plan(const CommandLine& line, MergedConfig config, const Registry& registry);

// `plan --calibrate`: measures the machines, and prints a file for --hardware.
absl::Status PrintCalibration(const Invocation& call);

// `check`: tests this machine's kernels and collectives against their references, and measures
// their rates.
absl::Status Check(const Invocation& call);

}  // namespace tessera
