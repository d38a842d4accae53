#include "trainer/report/run_record.h"

#include <unistd.h>

#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/json.h"
#include "parallel/status.h"
#include "trainer/report/out_folder.h"
#include "trainer/report/page.h"
#include "trainer/report/pictures.h"
#include "trainer/report/trace.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A kill may have cut the first line short, and a crash of the host may have left NULs.
bool IsOwnMetrics(const fs::path& file) {
  constexpr std::string_view kOpening = R"({"step":)";
  const std::optional<std::string> start = ReadStart(file);
  if (!start) return false;
  if (kOpening.starts_with(*start) || start->starts_with('\0')) return true;
  return start->starts_with(kOpening) && absl::ascii_isdigit((*start)[kOpening.size()]) &&
         (absl::StrContains(*start, R"("step_seconds":)") || !absl::StrContains(*start, '\n'));
}

// Truncates metrics.jsonl after the step `last_kept`. It also drops a line that a kill has cut
// short.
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

absl::StatusOr<RunRecord> RunRecord::Open(SettingsRecord settings, std::string config) {
  RunRecord record;
  record.settings_ = std::move(settings);
  record.config_ = std::move(config);
  const auto taken = [](const fs::path& path) {
    return BadInput(path.string(),
                    " was not written by the trainer, which needs that name. Move it away, or use "
                    "another --out.");
  };
  const fs::path file = record.metrics_file();
  if (Exists(file) && !IsOwnMetrics(file)) return taken(file);
  const fs::path folder = record.settings_.folder / kSettingsFolder;
  if (std::error_code error; Exists(folder) && !fs::is_directory(folder, error))
    return taken(folder);
  return record;
}

absl::Status RunRecord::Add(const StepMetrics& metrics) {
  if (!events_) TESSERA_RETURN_IF_ERROR(Start());
  nlohmann::ordered_json line = metrics.ToJson();
  last_line_ = DumpJson(line) + '\n';
  TESSERA_RETURN_IF_ERROR(AppendToFile(metrics_file(), last_line_));
  line.erase("step");
  line.erase("generations");
  return events_.value().Add(metrics.step, line);
}

absl::Status RunRecord::AddValidation(const StepMetrics& metrics) {
  // The line is replaced, unless the user has taken the file away meanwhile.
  std::error_code error;
  const uintmax_t size = fs::file_size(metrics_file(), error);
  if (!error && size >= last_line_.size()) {
    fs::resize_file(metrics_file(), size - last_line_.size(), error);
    TESSERA_RETURN_IF_ERROR(FileError("shorten", metrics_file(), error));
  }
  TESSERA_RETURN_IF_ERROR(AppendToFile(metrics_file(), DumpJson(metrics.ToJson()) + '\n'));
  return events_.value().Add(metrics.step, metrics.ValidationToJson());
}

absl::Status RunRecord::AddPictures(int64_t step, const Pictures& pictures) const {
  return WritePictures(settings_.folder / kPicturesFolder, step, pictures);
}

void RunRecord::Sync() const {
  if (!events_) return;
  std::ignore = SyncToDisk(metrics_file());
  std::ignore = events_->Sync();
}

absl::Status RunRecord::Start() {
  const int64_t steps_done = settings_.steps_done;
  TESSERA_RETURN_IF_ERROR(steps_done == 0 ? MoveEarlierRunAside()
                                          : DropLaterSteps(metrics_file(), steps_done));
  TESSERA_RETURN_IF_ERROR(settings_.Write(config_));
  TESSERA_ASSIGN_OR_RETURN(events_, EventFile::Create(settings_.folder, steps_done + 1));
  return absl::OkStatus();
}

absl::Status RunRecord::MoveEarlierRunAside() const {
  const fs::path& folder = settings_.folder;
  std::vector<fs::path> files = settings_.Files();
  for (const std::string& name : EventFile::NamesIn(folder)) files.emplace_back(name);
  if (IsOwnMetrics(metrics_file())) files.emplace_back(kMetrics);
  if (Page::IsPage(folder / kReport)) files.emplace_back(kReport);
  if (Trace::IsTrace(folder / kTrace)) files.emplace_back(kTrace);
  for (const fs::path& file : ListFolder(folder / kPicturesFolder).value_or(FolderEntries())) {
    if (IsPicture(file)) files.push_back(kPicturesFolder / file.filename());
  }
  if (files.empty()) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(const fs::path earlier, CreateFirstFree([&](int number) {
                             return (folder / absl::StrCat("earlier-", number)).string();
                           }));
  for (const fs::path& file : files) {
    TESSERA_RETURN_IF_ERROR(CreateFolder((earlier / file).parent_path()));
    std::error_code error;
    fs::rename(folder / file, earlier / file, error);
    TESSERA_RETURN_IF_ERROR(FileError("move", folder / file, error));
  }
  return absl::OkStatus();
}

fs::path RunRecord::metrics_file() const { return settings_.folder / kMetrics; }

}  // namespace tessera
