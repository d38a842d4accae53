// All that a training run keeps in --out: its metrics and its checkpoints, in step with each other.
//
// Its methods are collectives, but for `has_outcome`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "trainer/base/out_folder.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/commands/invocation.h"
#include "trainer/job/run_notes.h"
#include "trainer/report/metrics.h"
#include "trainer/report/run_record.h"

namespace tessera {

class Recorder {
 public:
  // `notes` are those of the job as it starts.
  static absl::StatusOr<Recorder> Start(const Invocation& call, const std::string& folder,
                                        const Job& job, Checkpoints checkpoints, RunNotes notes);

  absl::Status Add(const StepMetrics& metrics, const Pictures& pictures);

  // Saves the job as it is, unless that step is saved or checkpoints are off. The metrics must have
  // caught up with it.
  absl::Status Save(bool background);

  // Waits for a save in the background. After one has failed, this and Save give that error.
  absl::Status Wait();
  bool has_outcome() const { return checkpoints_.has_outcome(); }

 private:
  Recorder(const Invocation& call, const Job& job, Checkpoints checkpoints, RunNotes notes);

  absl::Status Conclude(const absl::Status& saved);

  Invocation call_;
  const Job& job_;
  Checkpoints checkpoints_;
  RunNotes notes_;                   // Of the latest save.
  std::optional<RunRecord> record_;  // On the first rank.
  std::filesystem::path folder_;
  std::string saving_;  // The name of the checkpoint that is under way.
  absl::Status failure_;
};

}  // namespace tessera
