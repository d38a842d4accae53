// The training loop: it takes the steps, and reports, validates and saves along the way.
#pragma once

#include <cstdint>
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
  std::optional<RunRecord>& record;  // Set only on the first rank.
  int64_t& tokens_trained;           // Each step adds its tokens, without padding.
  // Whether to record the timeline of a step, and the callback that receives that timeline.
  std::function<bool(int64_t step)> wants_timeline;
  std::function<void(int64_t step, const std::vector<Interval>&)> add_timeline;
  // Optional. Continues the config's prompts, at each validation. A collective.
  std::function<absl::StatusOr<Generations>()> generate;
};

// Runs to the job's last step, or until any rank is asked to stop or has an error. In each case it
// saves the last good step, except after an exception in a job of several ranks. Returns the reason
// for an early stop, or kNone. A collective.
absl::StatusOr<StopRequest> RunSteps(const RunContext& context, const Training& training);

}  // namespace tessera
