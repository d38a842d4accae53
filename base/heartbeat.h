// Tells the trainer's watch for stuck ranks that a process is well, though its main thread sleeps.
#pragma once

#include <atomic>
#include <cstdint>

namespace tessera {

inline std::atomic<uint64_t>& Heartbeats() {
  static std::atomic<uint64_t> count;
  return count;
}

// For a thread that has made progress on work that the main thread may be waiting for.
inline void Heartbeat() { ++Heartbeats(); }

// While one lives, the main thread may sleep for any time.
class LongWait {
 public:
  LongWait() { ++Count(); }
  LongWait(const LongWait&) = delete;
  LongWait& operator=(const LongWait&) = delete;
  ~LongWait() { --Count(); }

  static bool IsOn() { return Count() > 0; }

 private:
  static std::atomic<int>& Count() {
    static std::atomic<int> count;
    return count;
  }
};

}  // namespace tessera
