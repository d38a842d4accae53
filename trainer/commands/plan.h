// The command `plan`.
#pragma once

#include "absl/status/status.h"
#include "trainer/commands/command_line.h"
#include "trainer/commands/invocation.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

// In this process alone.
absl::Status Plan(const CommandLine& line, MergedConfig config, const Registry& registry);

// `plan --calibrate`, on each rank of a job.
absl::Status PrintCalibration(const Invocation& call);

}  // namespace tessera
