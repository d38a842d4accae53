#include "trainer/report/trace.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json.h"

namespace tessera {
namespace {

using Kind = Interval::Kind;

constexpr const char* kTraceSignature = "{\"traceEvents\":[\n{\"args\":{\"name\":\"rank ";

Json ChromeEvent(const Trace::Event& event, double origin) {
  Json json = {
      {"name", event.kind == Kind::kWait ? "wait for " + event.name : event.name},
      {"cat", std::array{"compute", "collective", "wait"}[static_cast<size_t>(event.kind)]},
      {"ph", "X"},
      {"ts", 1e6 * (event.begin - origin)},
      {"dur", 1e6 * std::max(0.0, event.end - event.begin)}};
  if (event.kind == Kind::kCompute) return json;
  json["args"] = {{"group", event.group},
                  {"ranks", event.ranks},
                  {"bytes", event.bytes},
                  {"dtype", event.dtype}};
  return json;
}

Json Naming(const char* what, const std::string& name) {
  return {{"name", what}, {"ph", "M"}, {"args", {{"name", name}}}};
}

}  // namespace

void Trace::Add(int rank, const std::vector<Interval>& intervals) {
  std::vector<Event>& events = by_rank_[rank];
  for (const auto& [kind, name, begin, end, depth, group, bytes, dtype] : intervals) {
    events.push_back({kind, name, begin, end, depth, group ? group->name : "",
                      group ? DescribeRanks(group->ranks) : "", bytes, FormatDtype(dtype)});
  }
}

std::string Trace::Pack() const {
  Json rows = Json::array();
  for (const auto& [rank, events] : by_rank_) {
    for (const auto& [kind, name, begin, end, depth, group, ranks, bytes, dtype] : events) {
      rows.push_back({rank, kind, name, begin, end, depth, group, ranks, bytes, dtype});
    }
  }
  return DumpJson(rows);
}

void Trace::AddPacked(const std::string& packed) {
  for (const Json& row : Json::parse(packed)) {
    by_rank_[row[0]].push_back(
        {row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9]});
  }
}

double Trace::begin() const {
  double first = std::numeric_limits<double>::infinity();
  for (const auto& [rank, events] : by_rank_) {
    for (const Event& event : events) first = std::min(first, event.begin);
  }
  return first;
}

bool Trace::IsTrace(const std::filesystem::path& file) {
  return HasSignature(file, kTraceSignature);
}

absl::Status Trace::Write(const std::filesystem::path& file) const {
  return WriteOwnFile(file, kTraceSignature, [this, origin = begin()](std::ostream& stream) {
    const char* separator = "\n";
    const auto write = [&](Json event, int rank, size_t thread) {
      event["pid"] = rank;
      event["tid"] = thread;
      stream << std::exchange(separator, ",\n") << DumpJson(event);
    };
    stream << R"({"traceEvents":[)";
    for (const auto& [rank, events] : by_rank_) {
      write(Naming("process_name", absl::StrCat("rank ", rank)), rank, 0);
      std::map<std::string, size_t> threads;
      for (const Event& event : events) {
        const std::string name =
            event.kind == Kind::kCollective ? "group " + event.group : "compute";
        const auto [thread, is_new] = threads.emplace(name, threads.size());
        if (is_new) write(Naming("thread_name", name), rank, thread->second);
        write(ChromeEvent(event, origin), rank, thread->second);
      }
    }
    stream << "\n]}\n";
  });
}

}  // namespace tessera
