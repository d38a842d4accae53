#include "tools/bench/slow_link.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "parallel/backends/shared_memory.h"
#include "parallel/backends/threaded.h"

namespace tessera {
namespace {

// By one of two ranks.
int64_t BytesSent(const Call& call) {
  size_t bytes = 0;
  for (const Message& message : call.sends) bytes += message.tensor.nbytes();
  if (call.kind == Call::Kind::kAllReduce || call.kind == Call::Kind::kBroadcast) {
    bytes += call.output.nbytes();
  }
  if (call.input.defined()) {
    bytes += call.input.nbytes() / (call.kind == Call::Kind::kAllGather ? 1 : 2);
  }
  return static_cast<int64_t>(bytes);
}

class NoTransport final : public Transport {
 public:
  void Execute(const Call& call) override {
    if (call.input.defined()) call.output.copy_(call.input);
  }
};

}  // namespace

class SlowLink::End final : public Backend {
 public:
  End(std::shared_ptr<Backend> inner, SlowLink& link, Membership membership)
      : inner_(std::move(inner)), link_(link), membership_(std::move(membership)) {}

  Waiter Start(Call call) override {
    const int64_t bytes = BytesSent(call);
    size_t number = 0;
    {
      const std::scoped_lock lock(link_.mutex_);
      number = link_.started_[membership_.index]++;
      link_.transfers_.resize(std::max(link_.transfers_.size(), number + 1));
      Transfer& transfer = link_.transfers_[number];
      link_.bytes_sent_ += std::max<int64_t>(0, bytes - transfer.bytes);
      transfer = {Clock::now(), std::max(bytes, transfer.bytes), link_.seconds_a_byte_};
    }
    return [this, number, wait = inner_->Start(std::move(call))] {
      wait();
      std::this_thread::sleep_until(EndOf(number));
    };
  }

 private:
  // Of a call that both ranks have made.
  Clock::time_point EndOf(size_t number) {
    const std::scoped_lock lock(link_.mutex_);
    std::vector<Clock::time_point>& ends = link_.ends_;
    while (ends.size() <= number) {
      const auto [made, bytes, seconds_a_byte] = link_.transfers_[ends.size()];
      const std::chrono::duration<double> length(static_cast<double>(bytes) * seconds_a_byte);
      ends.push_back(std::max(made, ends.empty() ? made : ends.back()) +
                     std::chrono::duration_cast<Clock::duration>(length));
    }
    return ends[number];
  }

  std::shared_ptr<Backend> inner_;
  SlowLink& link_;
  Membership membership_;
};

StandIn SlowLink::AsStandIn() {
  return {.connect = [this](const auto& store, const Membership& membership,
                            at::Device) -> std::shared_ptr<Backend> {
    TORCH_CHECK(membership.size() <= 2, "A slow link has two ends");
    if (membership.size() == 1) {
      return MakeThreadedBackend(std::make_unique<NoTransport>(), membership);
    }
    return std::make_shared<End>(
        MakeThreadedBackend(ConnectSharedMemory(*store, membership, /*spin=*/false).value(),
                            membership),
        *this, membership);
  }};
}

}  // namespace tessera
