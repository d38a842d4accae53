// The files that the first rank writes during a run: its settings, metrics.jsonl, TensorBoard's
// events and pictures. It moves and replaces only files that it recognises as the trainer's own.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "trainer/report/event_file.h"
#include "trainer/report/metrics.h"
#include "trainer/report/settings_record.h"

namespace tessera {

class RunRecord {
 public:
  // Nothing on disk changes until the first step is added. It is an error if the folder has a
  // metrics.jsonl that another program wrote.
  static absl::StatusOr<RunRecord> Open(SettingsRecord settings, std::string config);

  // Records a step. The first call drops the records of steps after the one that the run resumes
  // from or, for a new run, moves an earlier run's files to a folder earlier-N.
  absl::Status Add(const StepMetrics& metrics);
  // Adds the validation losses to the step that was added last.
  absl::Status AddValidation(const StepMetrics& metrics);
  absl::Status AddPictures(int64_t step, const Pictures& pictures) const;

  // Flushes the metrics so far to disk. Errors are ignored.
  void Sync() const;

 private:
  absl::Status Start();
  absl::Status MoveEarlierRunAside() const;
  std::filesystem::path metrics_file() const;

  SettingsRecord settings_;
  std::string config_;
  std::optional<EventFile> events_;  // From the first step on.
  std::string last_line_;
};

}  // namespace tessera
