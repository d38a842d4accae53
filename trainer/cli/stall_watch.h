// Applies the job's timeout where no collective's own timeout does: to a rank that is stuck in a
// file system, or in a call that NCCL does not return from.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "parallel/call_history.h"

namespace tessera {

// Watches the thread that constructs it. That thread is stuck if, for a little longer than
// `timeout`, it stays in one collective, or neither runs nor gets a heartbeat (base/heartbeat.h).
class StallWatch {
 public:
  // `history` may be null. `fail` is called on another thread.
  StallWatch(std::chrono::milliseconds timeout, std::shared_ptr<const CallHistory> history,
             std::function<void(const std::string&)> fail);
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch() { done_.Notify(); }

 private:
  absl::Notification done_;
  std::jthread thread_;
};

}  // namespace tessera
