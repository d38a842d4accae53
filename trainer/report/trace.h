// The timelines of several ranks, and their form as a Chrome trace.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "parallel/timeline.h"

namespace tessera {

class Trace {
 public:
  // A copy of an Interval without its pointers, so that it can be sent to another process.
  struct Event {
    Interval::Kind kind;
    std::string name;
    double begin;
    double end;
    int depth;
    std::string group;
    std::string ranks;  // As DescribeRanks formats them.
    int64_t bytes;
    std::string dtype;
  };

  void Add(int rank, const std::vector<Interval>& intervals);

  // Pack serializes the trace for another rank, where AddPacked merges it in.
  std::string Pack() const;
  void AddPacked(const std::string& packed);

  const std::map<int, std::vector<Event>>& by_rank() const { return by_rank_; }
  double begin() const;

  // Write writes a Chrome trace in which each rank is a process, with one thread for compute and
  // waits, and one for each group's collectives. It replaces only a file that it wrote itself,
  // which IsTrace detects.
  static bool IsTrace(const std::filesystem::path& file);
  absl::Status Write(const std::filesystem::path& file) const;

 private:
  std::map<int, std::vector<Event>> by_rank_;
};

}  // namespace tessera
