// The folder that holds what a run writes.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace tessera {

inline constexpr const char* kPicturesFolder = "pictures";
inline constexpr const char* kEvalPicturesFolder = "eval-pictures";
inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kReport = "report.html";
inline constexpr const char* kTrace = "trace.json";

// Creates a folder that no other run has, such as "runs/20260131-235959", and returns its path.
absl::StatusOr<std::string> NewOutFolder();

absl::Status CreateFolder(const std::filesystem::path& folder);

// Creates the first of the folders name(1), name(2) and so on that does not exist, and returns its
// path.
absl::StatusOr<std::string> CreateFirstFree(const std::function<std::string(int)>& name);

std::filesystem::path CheckpointsIn(const std::filesystem::path& folder);

}  // namespace tessera
