// The loop of `train`: it takes the steps, and reports, validates and saves on the way.
#pragma once

#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "parallel/timeline.h"
#include "trainer/data/data_hashes.h"
#include "trainer/job/run_context.h"
#include "trainer/job/saver.h"
#include "trainer/job/stop_request.h"
#include "trainer/report/run_record.h"

namespace tessera {

struct Training {
  Job& job;
  DataHashes& hashes;
  Saver& saver;
  std::optional<RunRecord>& record;  // On the first rank.
  // Whether to record the timeline of a step, and what takes that timeline.
  std::function<bool(int64_t step)> wants_timeline;
  std::function<void(int64_t step, const std::vector<Interval>&)> add_timeline;
};

// Runs to the job's last step, or until any rank is asked to stop or has an error. Whichever it is,
// it saves the last good step. Only an exception in a job of several ranks ends it without that. A
// collective.
absl::StatusOr<StopRequest> RunSteps(const RunContext& context, const Training& training);

}  // namespace tessera
