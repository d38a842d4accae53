#include "trainer/report/out_folder.h"

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include <stdexcept>
#include <system_error>

#include "parallel/status.h"
#include "trainer/files.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.textproto";
constexpr const char* kMetrics = "metrics.jsonl";

absl::Status FolderError(const fs::path& folder, const std::error_code& error) {
  return BadInput("Cannot create the folder ", folder.string(), ": ", error.message(),
                  ". Choose another with --out.");
}

// Creates the first of name(1), name(2) and so on that does not exist.
template <typename Name>
absl::StatusOr<std::string> CreateFirstFree(const Name& name) {
  for (int number = 1;; ++number) {
    std::error_code error;
    if (fs::create_directories(name(number), error)) return name(number);
    if (error) return FolderError(name(number), error);
  }
}

absl::Status MoveEarlierRunAside(const fs::path& folder) {
  fs::path earlier;
  for (const char* const file : {kConfig, kMetrics}) {
    std::error_code error;
    if (!fs::exists(folder / file, error)) continue;
    if (earlier.empty()) {
      TESSERA_ASSIGN_OR_RETURN(earlier, CreateFirstFree([&](int number) {
                                 return (folder / absl::StrCat("earlier-", number)).string();
                               }));
    }
    if (rename((folder / file).c_str(), (earlier / file).c_str()) != 0) {
      return BadInput(DescribeFileError("move", folder / file));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> NewOutFolder() {
  const std::string stem =
      absl::FormatTime("runs/%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
  return CreateFirstFree(
      [&](int number) { return number == 1 ? stem : absl::StrCat(stem, "-", number); });
}

absl::Status CreateFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return error ? FolderError(folder, error) : absl::OkStatus();
}

absl::StatusOr<RunRecord> RunRecord::Start(const fs::path& folder, std::string_view config) {
  TESSERA_RETURN_IF_ERROR(MoveEarlierRunAside(folder));
  const absl::Status written =
      WriteFileWhole(folder / kConfig, [&](std::ostream& stream) { stream << config; });
  if (!written.ok()) return BadInput(written.message());
  RunRecord record;
  record.metrics_path_ = folder / kMetrics;
  record.metrics_.open(record.metrics_path_);
  if (!record.metrics_) return BadInput(DescribeFileError("write", record.metrics_path_));
  return record;
}

void RunRecord::AddMetrics(std::string_view line) {
  if (!(metrics_ << line << '\n' << std::flush)) {
    throw std::runtime_error(DescribeFileError("write", metrics_path_));
  }
}

}  // namespace tessera
