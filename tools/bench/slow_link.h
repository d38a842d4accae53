// Shared memory between two ranks that behaves as a network link of a chosen speed.
//
// The link carries one call at a time, of any group, from when both ranks have made it. The data
// really moves, and a wait then sleeps until the link would be through. So, like a network card,
// the link needs no core to keep time.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

#include "parallel/world.h"

namespace tessera {

class SlowLink {
 public:
  // For ranks that are threads of this process. The link must outlive them.
  StandIn AsStandIn();

  void set_seconds_a_byte(double seconds) { seconds_a_byte_ = seconds; }  // Each way.
  int64_t bytes_sent() const { return bytes_sent_; }  // For each call, by the rank that sends more.

 private:
  class End;
  using Clock = std::chrono::steady_clock;
  struct Transfer {
    Clock::time_point made;  // By the later rank.
    int64_t bytes = 0;
    double seconds_a_byte = 0;
  };

  std::atomic<double> seconds_a_byte_ = 0;
  std::atomic<int64_t> bytes_sent_ = 0;
  std::mutex mutex_;
  std::vector<Transfer> transfers_;
  std::array<size_t, 2> started_{};  // By rank.
  std::vector<Clock::time_point> ends_;
};

}  // namespace tessera
