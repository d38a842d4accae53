// The folder that holds what a run writes.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace tessera {

// Such as "runs/20260131-235959", and no other run's.
absl::StatusOr<std::string> NewOutFolder();

absl::Status CreateFolder(const std::filesystem::path& folder);

// The files that the first rank writes: config.textproto and metrics.jsonl.
class RunRecord {
 public:
  // An earlier run's are moved to a folder earlier-N first.
  static absl::StatusOr<RunRecord> Start(const std::filesystem::path& folder,
                                         std::string_view config);

  // Throws if the line cannot be written.
  void AddMetrics(std::string_view line);

 private:
  std::filesystem::path metrics_path_;
  std::ofstream metrics_;
};

}  // namespace tessera
