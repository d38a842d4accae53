// The loop of `train`: it takes the steps, and reports, validates and saves on the way.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "trainer/commands/invocation.h"
#include "trainer/commands/run_report.h"
#include "trainer/commands/saver.h"
#include "trainer/commands/stop_request.h"
#include "trainer/data/data_hashes.h"
#include "trainer/report/run_record.h"

namespace tessera {

struct Training {
  Job& job;
  DataHashes& hashes;
  Saver& saver;
  std::optional<RunRecord>& record;  // On the first rank.
  RunReport& report;
};

// Runs to the job's last step, or until any rank is asked to stop or has an error. Whichever it is,
// it saves the last good step. Only an exception in a job of several ranks ends it without that. A
// collective.
absl::StatusOr<StopRequest> RunSteps(const Invocation& call, const Training& training);

}  // namespace tessera
