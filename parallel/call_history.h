// A rank's latest collectives, for finding out where a job is stuck. Any thread may use it.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace tessera {

class CallHistory {
 public:
  enum class State : uint8_t { kStarted, kAwaited, kDone };

  // Returns what to call it by.
  int64_t Add(std::string description);
  void Set(int64_t call, State state);

  // The newest call that is being waited for, if there is one.
  std::optional<std::string> Awaited() const;
  // Empty before the first.
  std::string Newest() const;

  // A line for each, the oldest first.
  std::string ToString() const;

 private:
  struct Entry {
    std::string description;
    State state = State::kStarted;
  };

  mutable std::mutex mutex_;
  std::map<int64_t, Entry> entries_;
  int64_t added_ = 0;
};

}  // namespace tessera
