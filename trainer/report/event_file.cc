#include "trainer/report/event_file.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <system_error>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/report/event.pb.h"

namespace tessera {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".tessera";

template <typename Integer>
std::string BytesOf(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string WithChecksum(const std::string& bytes) {
  return bytes +
         BytesOf(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + 0xa282ead8U);
}

}  // namespace

std::vector<std::string> EventFile::NamesIn(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && name.ends_with(kSuffix)) names.push_back(name);
  }
  return names;
}

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& folder,
                                            int64_t first_step) {
  // TensorBoard orders files by name, so the new one must sort last even if another host's clock
  // was ahead.
  int64_t seconds = absl::ToUnixSeconds(absl::Now());
  for (const std::string& name : NamesIn(folder)) {
    if (int64_t earlier = 0; absl::SimpleAtoi(name.substr(kPrefix.size(), 10), &earlier)) {
      seconds = std::max(seconds, earlier + 1);
    }
  }
  EventFile file;
  file.path_ = folder / absl::StrFormat("%s%010d%s", kPrefix, seconds, kSuffix);
  report::Event version;
  version.set_file_version("brain.Event:2");
  TESSERA_RETURN_IF_ERROR(file.Write(version));
  report::Event start;
  start.set_step(first_step);
  start.mutable_session_log()->set_status(report::Event::SessionLog::START);
  TESSERA_RETURN_IF_ERROR(file.Write(start));
  return file;
}

absl::Status EventFile::Add(int64_t step, const std::map<std::string, double>& scalars) const {
  report::Event event;
  event.set_step(step);
  for (const auto& [tag, scalar] : scalars) {
    report::Event::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(scalar));
  }
  return Write(event);
}

absl::Status EventFile::Sync() const { return SyncToDisk(path_); }

absl::Status EventFile::Write(report::Event& event) const {
  event.set_wall_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string payload = event.SerializeAsString();
  return AppendToFile(path_,
                      WithChecksum(BytesOf(uint64_t{payload.size()})) + WithChecksum(payload));
}

}  // namespace tessera
