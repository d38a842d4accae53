// The loop of `train`: it takes the steps, and reports, validates and saves on the way.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/commands/invocation.h"
#include "trainer/commands/recorder.h"
#include "trainer/commands/run_report.h"
#include "trainer/commands/stop_request.h"

namespace tessera {

// Runs to the job's last step, or until any rank is asked to stop, and then saves. It saves too if
// bad data stops it. A collective.
absl::StatusOr<StopRequest> RunSteps(const Invocation& call, Job& job, Recorder& recorder,
                                     RunReport& report);

}  // namespace tessera
