#include "parallel/backends/threaded.h"

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

namespace tessera {
namespace {

// The queue of calls. It is shared by the backend, its thread and its waiters, any of which may
// outlive the others.
class Queue {
 public:
  Queue(std::unique_ptr<Transport> transport, Membership membership)
      : transport_(std::move(transport)), membership_(std::move(membership)) {}

  // Returns the call's number.
  uint64_t Push(Call call) {
    const std::scoped_lock lock(mutex_);
    calls_.push_back(std::move(call));
    changed_.notify_all();
    return started_++;
  }

  void Wait(uint64_t number) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ > number; });
    if (number >= succeeded_) throw std::runtime_error(failure_);
  }

  // Runs the call on this thread, once those before it are done.
  void Run(Call call) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ == started_; });
    ++started_;
    Execute(std::move(call), lock);
    if (succeeded_ < finished_) throw std::runtime_error(failure_);
  }

  // The body of the backend's thread.
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return closed_ || !calls_.empty(); });
      if (calls_.empty()) return;
      Call call = std::move(calls_.front());
      calls_.pop_front();
      Execute(std::move(call), lock);
      changed_.notify_all();
    }
  }

  // Makes Serve return once the queue is empty. Returns whether all calls have already finished.
  bool Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
    return finished_ == started_;
  }

 private:
  // Runs the call with the lock released, and retakes the lock to record the result. The call's
  // tensors are released before that.
  void Execute(Call call, std::unique_lock<std::mutex>& lock) {
    if (transport_) {
      lock.unlock();
      if (call.times) call.times->begin = WallSeconds();
      std::optional<std::string> failure =
          FailureOf(call, membership_, [&] { transport_->Execute(call); });
      if (call.times) call.times->end = WallSeconds();
      if (failure) transport_.reset();  // Peers see this rank leave, and so fail at once too.
      call = {};
      lock.lock();
      if (failure) {
        failure_ = *std::move(failure);
      } else {
        ++succeeded_;
      }
    }
    ++finished_;
  }

  std::unique_ptr<Transport> transport_;  // Null after a failure.
  const Membership membership_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Call> calls_;
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
  uint64_t succeeded_ = 0;
  std::string failure_;
  bool closed_ = false;
};

class ThreadedBackend final : public Backend {
 public:
  ThreadedBackend(std::shared_ptr<Queue> queue, Transport::Lender lend)
      : queue_(std::move(queue)), lend_(std::move(lend)) {}

  ~ThreadedBackend() override {
    if (!thread_.joinable()) return;
    if (queue_->Close()) {
      thread_.join();
    } else {
      thread_.detach();  // It may be waiting for a peer.
    }
  }

  Waiter Start(Call call) override {
    if (!thread_.joinable()) thread_ = std::thread(&Queue::Serve, queue_);
    return [queue = queue_, number = queue_->Push(std::move(call))] { queue->Wait(number); };
  }

  void Run(Call call) override { queue_->Run(std::move(call)); }

  std::vector<at::Tensor> SharedBuffers(int64_t bytes) override {
    return lend_ ? lend_(bytes) : std::vector<at::Tensor>();
  }

 private:
  std::shared_ptr<Queue> queue_;
  Transport::Lender lend_;
  std::thread thread_;  // From the first asynchronous call on.
};

}  // namespace

std::shared_ptr<Backend> MakeThreadedBackend(std::unique_ptr<Transport> transport,
                                             Membership membership) {
  const Transport::Lender lend = transport->GetLender();
  return std::make_shared<ThreadedBackend>(
      std::make_shared<Queue>(std::move(transport), std::move(membership)), lend);
}

}  // namespace tessera
