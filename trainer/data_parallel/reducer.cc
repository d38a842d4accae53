#include "trainer/data_parallel/reducer.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "autograd/ops/gpu.h"
#include "autograd/ops/launch.h"

namespace tessera {
namespace {

using torch::autograd::variable_list;

// Stands in for a parameter's AccumulateGrad, and like it runs as soon as its gradient is ready.
// NOLINTNEXTLINE(misc-multiple-inheritance): GradientSink is an interface.
class DepositNode final : public torch::autograd::Node, public GradientSink {
 public:
  DepositNode(std::shared_ptr<Reducer> reducer, size_t slot, const at::Tensor& parameter)
      : Node(/*sequence_nr=*/std::numeric_limits<uint64_t>::max()),
        reducer_(std::move(reducer)),
        slot_(slot) {
    add_input_metadata(parameter);
  }

  Place Open() override { return reducer_->Open(slot_); }
  Deferral deferral() override { return reducer_->DeferralOf(slot_); }

 private:
  variable_list apply(variable_list&& gradients) override {
    const variable_list taken = std::move(gradients);
    if (!taken[0].defined()) return {};
    const auto deposit = [gradient = taken[0]](GradientSink* sink) {
      const auto [target, adds] = sink->Open();
      adds ? target.add_(gradient)
           : target.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
    };
    if (const auto [queue, lasting] = deferral(); queue != nullptr) {
      queue->emplace_back(std::bind_front(deposit, lasting));
    } else {
      deposit(this);
    }
    return {};
  }

  std::shared_ptr<Reducer> reducer_;
  size_t slot_;
};

// Replaces parameters' gradient accumulators while it lives. A tensor holds its accumulator only
// weakly, so this also keeps the replacements alive until the autograd graph owns them.
class Interception {
 public:
  Interception() = default;
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception() {
    for (const Entry& entry : entries_) {
      torch::autograd::impl::set_grad_accumulator(entry.parameter, entry.before);
    }
  }

  void Add(const at::Tensor& parameter, const std::shared_ptr<torch::autograd::Node>& node) {
    entries_.push_back(
        {parameter, torch::autograd::impl::try_get_grad_accumulator(parameter), node});
    torch::autograd::impl::set_grad_accumulator(parameter, node);
  }

 private:
  struct Entry {
    at::Tensor parameter;
    std::shared_ptr<torch::autograd::Node> before;
    std::shared_ptr<torch::autograd::Node> node;
  };

  std::vector<Entry> entries_;
};

}  // namespace

Reducer::Reducer(std::shared_ptr<const Bucket> bucket, DataParallelGroups groups,
                 const DataParallelOptions& options, bool mirrored)
    : bucket_(std::move(bucket)),
      groups_(std::move(groups)),
      reduce_dtype_(options.reduce_dtype.value_or(bucket_->master().scalar_type())),
      deposit_dtype_(reduce_dtype_),
      gradient_dtype_(options.keep_low_precision_grads ? reduce_dtype_
                                                       : bucket_->master().scalar_type()),
      scatters_(groups_.shard.size() > 1 || options.cpu_offload ||
                gradient_dtype_ != bucket_->master().scalar_type()),
      mirrored_(mirrored),
      offloads_(options.cpu_offload),
      deposited_(bucket_->slots().size()),
      used_(bucket_->slots().size()) {
  const at::ScalarType compute = bucket_->compute_dtype();
  if (!scatters_) {
    deposit_dtype_ = bucket_->master().scalar_type();
  } else if (at::promoteTypes(compute, reduce_dtype_) == reduce_dtype_ &&
             ops::IsCpu(bucket_->device())) {
    // Send the narrower dtype, and let the CPU's reduce-scatter widen it. NCCL cannot do that.
    deposit_dtype_ = compute;
  }
}

std::shared_ptr<void> Reducer::Intercept() {
  const auto interception = std::make_shared<Interception>();
  for (size_t slot = 0; slot < bucket_->slots().size(); ++slot) {
    const at::Tensor& parameter = bucket_->slots()[slot].parameter.tensor;
    if (!parameter.requires_grad()) continue;
    interception->Add(parameter,
                      std::make_shared<DepositNode>(shared_from_this(), slot, parameter));
  }
  return interception;
}

void Reducer::ExpectSums() {
  if (scatters_) deposit_dtype_ = at::promoteTypes(deposit_dtype_, reduce_dtype_);
}

void Reducer::ExpectMicroBatches() {
  deposit_dtype_ = at::promoteTypes(deposit_dtype_, gradient_dtype_);
}

GradientSink::Deferral Reducer::DeferralOf(size_t slot) {
  if (queue_ == nullptr) return {};
  return {queue_, &lasting_.try_emplace(slot, this, slot).first->second};
}

GradientSink::Place Reducer::Open(size_t slot) {
  TORCH_CHECK(
      bucket_->is_bound(), "The gradient of ", bucket_->slots()[slot].parameter.name,
      " did not come through the outputs of its unit. Return every tensor that the loss uses.");
  return PlaceOf(slot);
}

GradientSink::Place Reducer::PlaceOf(size_t slot) {
  if (!deposits_.defined()) {
    deposits_ = at::empty({bucket_->size()}, at::device(bucket_->device()).dtype(deposit_dtype_));
    ops::TagMemory(deposits_, MemoryUse::kGradients);
  }
  const bool adds = deposited_[slot];
  deposited_[slot] = true;
  used_[slot] = 1;
  return {Bucket::InWhole(deposits_, bucket_->slots()[slot]), adds};
}

at::Tensor Reducer::TakeDeposits() {
  if (!deposits_.defined()) {
    return at::zeros({bucket_->size()}, at::device(bucket_->device()).dtype(deposit_dtype_));
  }
  int64_t filled = 0;
  const auto zero_until = [&](int64_t end) {
    if (end > filled) deposits_.slice(0, filled, end).zero_();
  };
  std::vector<Range> places;
  for (size_t slot = 0; slot < deposited_.size(); ++slot) {
    if (deposited_[slot]) places.push_back(bucket_->slots()[slot].place);
    deposited_[slot] = false;
  }
  std::ranges::sort(places, {}, &Range::begin);
  for (const Range place : places) {
    zero_until(place.begin);
    filled = std::max(filled, place.end);
  }
  zero_until(bucket_->size());
  return std::exchange(deposits_, {});
}

void Reducer::SetAside(const at::Tensor& deposits) {
  set_aside_ = set_aside_.defined() ? set_aside_.add_(deposits) : deposits;
}

void Reducer::DepositSetAside() {
  deposits_ = std::exchange(set_aside_, {});
  deposited_.assign(deposited_.size(), true);
}

void Reducer::Discard() {
  set_aside_.reset();
  deposits_.reset();
  total_.reset();
  deposited_.assign(deposited_.size(), false);
  used_.assign(used_.size(), 0);
  scatter_.reset();
  scattered_.reset();
  landing_.reset();
  queue_ = nullptr;
  sync_ = {};
}

void Reducer::StartScatter() {
  if (!scatters_) return;
  const bool is_wider = at::promoteTypes(deposit_dtype_, reduce_dtype_) != reduce_dtype_;
  scattered_ = is_wider ? TakeDeposits().to(reduce_dtype_) : TakeDeposits();
  scatter_ =
      groups_.scatter.value_or(groups_.shard).StartReduceScatter(scattered_, 0, reduce_dtype_);
}

void Reducer::EndScatter() {
  if (!scatter_) return;
  const at::Tensor shard = std::exchange(scatter_, {}).value().Wait();
  scattered_.reset();
  ops::TagMemory(shard, MemoryUse::kGradients);
  if (!offloads_) return AddToTotal(shard);
  Land();
  landing_ = SideCopy::ToHost(shard);
}

void Reducer::Land() {
  if (!landing_) return;
  const at::Tensor shard = std::exchange(landing_, {}).value().WaitOnHost();
  const ops::OnHost simulated;
  AddToTotal(shard);
}

void Reducer::AddToTotal(const at::Tensor& shard) {
  total_ = total_.defined() ? total_.add_(shard) : shard.to(gradient_dtype_);
}

void Reducer::StartSync() {
  Land();
  const ops::OnHost simulated(offloads_);
  if (scatters_ && !total_.defined()) {  // No backward has reached its unit.
    total_ = at::zeros_like(bucket_->master(), gradient_dtype_);
  }
  const at::Tensor total = scatters_ ? std::exchange(total_, {}) : TakeDeposits();
  sync_ = groups_.replicate.StartAllReduce(groups_.replicate.size() > 1 ? total.to(reduce_dtype_)
                                                                        : total);
}

void Reducer::Deliver(double scale, std::span<const int32_t> wanted) {
  const ops::OnHost simulated(offloads_);
  const at::Tensor sum = std::exchange(sync_, {}).Wait().to(gradient_dtype_);
  ops::TagMemory(sum, MemoryUse::kGradients);
  // Each copy was summed by different ranks, perhaps in a different order. Broadcast one copy, as a
  // difference in the last bit would make the replicated weights diverge for good.
  (mirrored_ ? groups_.model : groups_.axial).Broadcast(sum, 0);
  if (scale != 1) sum.mul_(scale);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Bucket::Slot& slot = bucket_->slots()[i];
    if (wanted[i] == 0 || !slot.parameter.tensor.requires_grad()) continue;
    at::Tensor& gradient = slot.parameter.tensor.mutable_grad();
    // No view, so that an optimizer may detach it in place.
    const at::Tensor part = bucket_->InShard(sum, slot).variable_data();
    gradient = gradient.defined() ? gradient.add_(part) : part;
  }
  used_.assign(used_.size(), 0);
}

}  // namespace tessera
