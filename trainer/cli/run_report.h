// Writes a training run's report.html, and the Chrome trace of the steps that --trace chooses.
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

  // Writes the report and the trace into `folder`, which must hold metrics.jsonl. A collective.
  absl::Status Write(const std::filesystem::path& folder) const;

 private:
  bool IsTraced(int64_t step) const;
  bool IsShown(int64_t step) const;
  Trace Gathered(const Trace& own) const;

  Invocation call_;
  const Job& job_;
  int64_t first_step_;
  int64_t usual_step_;  // The step that the report shows: the second, as the first warms up.
  Trace traced_;
  Trace shown_;
};

}  // namespace tessera
