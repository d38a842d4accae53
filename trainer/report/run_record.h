// The files that the first rank writes as a run goes: its settings, metrics.jsonl, TensorBoard's
// events and pictures. It moves and replaces only files that it can tell for the trainer's own.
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
  // It changes nothing until the first step is added. It is an error if the folder has a
  // metrics.jsonl of another program's.
  static absl::StatusOr<RunRecord> Open(SettingsRecord settings, std::string config);

  // The first call drops what is recorded of the steps after the one that the run starts from. If
  // that is 0, it moves an earlier run's files to a folder earlier-N.
  absl::Status Add(const StepMetrics& metrics);
  // For the step that was added last, once it has been validated too.
  absl::Status AddValidation(const StepMetrics& metrics);
  absl::Status AddPictures(int64_t step, const Pictures& pictures) const;

  // Waits until the metrics so far are on the disk, as far as that can be had.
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
