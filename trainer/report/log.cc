#include "trainer/report/log.h"

#include <glog/logging.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tessera {
namespace {

// Such as "[rank 3] ", and empty while there is no log.
std::string& Tag() {
  static auto* const tag = new std::string;
  return *tag;
}

void Write(google::LogSeverity severity, std::string_view text, std::source_location where) {
  if (Tag().empty()) return;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    google::LogMessage(where.file_name(), static_cast<int>(where.line()), severity).stream()
        << Tag() << line;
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
  Tag() = absl::StrCat("[rank ", rank, "] ");
}

void Log(std::string_view text, std::source_location where) {
  Write(google::GLOG_INFO, text, where);
}

void LogError(std::string_view text, std::source_location where) {
  Write(google::GLOG_ERROR, text, where);
}

}  // namespace tessera
