#include "parallel/backends/simulated.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace tessera {
namespace {

void FillWithZeros(const Call& call, int self) {
  for (const Message& message : call.receives) {
    if (message.tensor.is_cpu()) message.tensor.zero_();
  }
  if (!call.input.defined() || !call.output.is_cpu()) return;
  const at::Tensor own = call.input.clone();
  call.output.zero_();
  if (call.kind != Call::Kind::kAllGather) return;
  const int64_t begin = std::reduce(call.output_blocks.begin(), call.output_blocks.begin() + self);
  call.output.narrow(0, begin, own.numel()).copy_(own);
}

// NOLINTNEXTLINE(misc-multiple-inheritance): a Waiter may outlive its group.
class SimulatedBackend final : public Backend,
                               public std::enable_shared_from_this<SimulatedBackend> {
 public:
  SimulatedBackend(Membership membership, const Network& network,
                   std::shared_ptr<SimulatedClock> clock)
      : membership_(std::move(membership)),
        network_(network),
        spread_(network.SpreadOf(membership_.ranks)),
        clock_(std::move(clock)) {}

  // As on a GPU, the call's tensors stay allocated until the call is waited for.
  Waiter Start(Call call) override {
    FillWithZeros(call, membership_.index);
    const double end = network_.overlaps ? Schedule(call) : 0;
    return [self = shared_from_this(), call = std::move(call), end] {
      self->clock_->now =
          std::max(self->clock_->now, self->network_.overlaps ? end : self->Schedule(call));
    };
  }

  std::vector<at::Tensor> SharedBuffers(int64_t bytes) override {
    if (!network_.shares_memory || spread_.hosts > 1) return {};
    return std::vector(membership_.size(),
                       at::empty({bytes}, at::device(at::kMeta).dtype(at::kByte)));
  }

 private:
  // Returns when the call will end.
  double Schedule(const Call& call) {
    const double begin = std::max(clock_->now, free_at_);
    Network::Load load = network_.LoadOf(call, membership_, spread_);
    // While a link has other calls' data to move, this call gets half of its bandwidth.
    for (size_t link = 0; link < load.links.size(); ++link) {
      double& until = clock_->link_busy_until[link];
      const double own = load.links[link];
      load.links[link] += std::clamp(until - begin, 0.0, own);
      if (own > 0) until = std::max(until, begin) + own;
    }
    free_at_ = begin + load.seconds();
    clock_->communicates_until = std::max(clock_->communicates_until, free_at_);
    if (call.times) *call.times = {begin, free_at_};
    return free_at_;
  }

  Membership membership_;
  Network network_;
  Network::Spread spread_;
  std::shared_ptr<SimulatedClock> clock_;
  double free_at_ = 0;
};

}  // namespace

std::shared_ptr<Backend> MakeSimulatedBackend(Membership membership, const Network& network,
                                              std::shared_ptr<SimulatedClock> clock) {
  return std::make_shared<SimulatedBackend>(std::move(membership), network, std::move(clock));
}

}  // namespace tessera
