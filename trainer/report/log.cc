#include "trainer/report/log.h"

#include <glog/logging.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "parallel/status.h"

namespace tessera {
namespace {

struct Entry {
  google::LogSeverity severity;
  std::string text;
  std::source_location where;
};

struct State {
  std::string tag;           // Such as "[rank 3] ", and empty while there is no log.
  std::vector<Entry> early;  // What was logged before StartLog.
};

State& TheLog() {
  static auto* const state = new State;
  return *state;
}

void Write(google::LogSeverity severity, std::string_view text, std::source_location where) {
  if (TheLog().tag.empty()) return TheLog().early.push_back({severity, std::string(text), where});
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    google::LogMessage(where.file_name(), static_cast<int>(where.line()), severity).stream()
        << TheLog().tag << Printable(line);
  }
}

}  // namespace

void StartLog(const std::filesystem::path& file, int rank) {
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("tessera");
  FLAGS_timestamp_in_logfile_name = false;
  FLAGS_stderrthreshold = google::GLOG_FATAL;
  FLAGS_logbuflevel = -1;  // A rank may be killed at any moment.
  for (const auto severity :
       {google::GLOG_INFO, google::GLOG_WARNING, google::GLOG_ERROR, google::GLOG_FATAL}) {
    google::SetLogDestination(severity, severity == google::GLOG_INFO ? file.c_str() : "");
    google::SetLogSymlink(severity, "");
  }
  TheLog().tag = absl::StrCat("[rank ", rank, "] ");
  for (const auto& [severity, text, where] : std::exchange(TheLog().early, {})) {
    Write(severity, text, where);
  }
}

void Log(std::string_view text, std::source_location where) {
  Write(google::GLOG_INFO, text, where);
}

void LogError(std::string_view text, std::source_location where) {
  Write(google::GLOG_ERROR, text, where);
}

}  // namespace tessera
