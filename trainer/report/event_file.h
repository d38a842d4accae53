// Scalars for TensorBoard. Each start of a run writes a file of its own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

namespace report {
class Event;
}  // namespace report

class EventFile {
 public:
  // From `first_step` on, TensorBoard shows this file's values in place of those of the folder's
  // older files.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& folder, int64_t first_step);

  static std::vector<std::string> NamesIn(const std::filesystem::path& folder);

  absl::Status Add(int64_t step, const std::map<std::string, double>& scalars) const;
  absl::Status Sync() const;

 private:
  absl::Status Write(report::Event& event) const;

  std::filesystem::path path_;
};

}  // namespace tessera
