// The files that the first rank writes: config.textproto, metrics.jsonl and TensorBoard's events.
#pragma once

#include <filesystem>
#include <fstream>
#include <string_view>

#include "absl/status/statusor.h"
#include "trainer/report/event_file.h"
#include "trainer/report/metrics.h"

namespace tessera {

class RunRecord {
 public:
  // The metrics of later steps than `steps_done` are dropped. If it is 0, an earlier run's files
  // are moved to a folder earlier-N.
  static absl::StatusOr<RunRecord> Start(const std::filesystem::path& folder,
                                         std::string_view config, int64_t steps_done);

  absl::Status Add(const StepMetrics& metrics);

  // Waits until the metrics so far are on the disk.
  absl::Status Sync() const;

 private:
  std::filesystem::path metrics_path_;
  std::ofstream metrics_;
  EventFile events_;
};

}  // namespace tessera
