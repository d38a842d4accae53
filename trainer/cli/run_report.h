// The report of a training run, and the trace of the steps that --trace chooses.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "parallel/timeline.h"
#include "trainer/cli/invocation.h"
#include "trainer/report/trace.h"

namespace tessera {

// It is an error if --trace names a step that the job will not take.
absl::Status CheckTracedSteps(const CommandLine& line, const Job& job);

class RunReport {
 public:
  RunReport(const Invocation& call, const Job& job);

  bool Wants(int64_t step) const { return IsTraced(step) || IsShown(step); }
  void Add(int64_t step, const std::vector<Interval>& intervals);

  // The folder must have the metrics. It is a collective.
  absl::Status Write(const std::filesystem::path& folder) const;

 private:
  bool IsTraced(int64_t step) const;
  bool IsShown(int64_t step) const;
  Trace Gathered(const Trace& own) const;

  Invocation call_;
  const Job& job_;
  int64_t first_step_;
  int64_t usual_step_;  // The second that is taken, as the first warms up.
  Trace traced_;
  Trace shown_;
};

}  // namespace tessera
