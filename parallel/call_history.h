// Records a rank's most recent collectives, for finding out where a job is stuck. Thread-safe.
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

  // Records a started call, and returns the id to pass to Set.
  int64_t Add(std::string description);
  void Set(int64_t call, State state);

  // Returns the description of the newest call that is being waited for, if there is one.
  std::optional<std::string> Awaited() const;
  // Returns the description of the newest call, or an empty string if there has been none.
  std::string Newest() const;

  // Returns one line for each recorded call, with its state, oldest first.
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
