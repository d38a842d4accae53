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
  // An Interval that needs nothing of its process.
  struct Event {
    Interval::Kind kind;
    std::string name;
    double begin;
    double end;
    int depth;
    std::string group;
    std::string ranks;  // By DescribeRanks.
    int64_t bytes;
    std::string dtype;
  };

  void Add(int rank, const std::vector<Interval>& intervals);

  // To take it to another rank.
  std::string Pack() const;
  void AddPacked(const std::string& packed);

  const std::map<int, std::vector<Event>>& by_rank() const { return by_rank_; }
  double begin() const;

  // A rank is a process. Its first thread has the work and the waits, and each group another. It
  // replaces no file but another such trace.
  static bool IsTrace(const std::filesystem::path& file);
  absl::Status Write(const std::filesystem::path& file) const;

 private:
  std::map<int, std::vector<Event>> by_rank_;
};

}  // namespace tessera
