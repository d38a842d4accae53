#include "trainer/report/run_record.h"

#include <unistd.h>

#include <map>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "parallel/status.h"
#include "trainer/base/files.h"
#include "trainer/base/out_folder.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.textproto";

absl::Status MoveEarlierRunAside(const fs::path& folder) {
  fs::path earlier;
  std::vector<std::string> files = EventFile::NamesIn(folder);
  files.insert(files.end(), {kConfig, kMetrics, kPicturesFolder, kReport, kTrace});
  for (const std::string& file : files) {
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

// It also drops a line that a kill has cut short.
absl::Status DropLaterSteps(const fs::path& file, int64_t last_kept) {
  std::ifstream lines(file, std::ios::binary);
  if (!lines) return absl::OkStatus();
  size_t kept = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof(); kept += line.size() + 1) {
    nlohmann::json metrics = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (metrics.is_object() && metrics["step"].is_number() && metrics["step"] > last_kept) break;
    if (line.starts_with('\0')) break;  // What a crash of the host can leave at the end.
  }
  if (lines.bad() || truncate(file.c_str(), static_cast<off_t>(kept)) != 0) {
    return BadInput(DescribeFileError("shorten", file));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RunRecord> RunRecord::Start(const fs::path& folder, std::string_view config,
                                           int64_t steps_done) {
  TESSERA_RETURN_IF_ERROR(steps_done == 0 ? MoveEarlierRunAside(folder)
                                          : DropLaterSteps(folder / kMetrics, steps_done));
  const absl::Status written =
      WriteFileWhole(folder / kConfig, [&](std::ostream& stream) { stream << config; });
  if (!written.ok()) return BadInput(written.message());
  RunRecord record;
  record.metrics_path_ = folder / kMetrics;
  record.metrics_.open(record.metrics_path_, std::ios::app);
  if (!record.metrics_) return BadInput(DescribeFileError("write", record.metrics_path_));
  TESSERA_ASSIGN_OR_RETURN(record.events_, EventFile::Create(folder, steps_done + 1));
  return record;
}

absl::Status RunRecord::Add(const StepMetrics& metrics) {
  const nlohmann::ordered_json line = metrics.ToJson();
  if (!(metrics_ << line.dump() + '\n' << std::flush)) {
    return absl::UnavailableError(DescribeFileError("write", metrics_path_));
  }
  std::map<std::string, double> scalars = line;
  scalars.erase("step");
  return events_.Add(metrics.step, scalars);
}

absl::Status RunRecord::Sync() const {
  TESSERA_RETURN_IF_ERROR(SyncToDisk(metrics_path_));
  return events_.Sync();
}

}  // namespace tessera
