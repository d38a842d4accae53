#include "trainer/data_parallel/engine.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "autograd/differentiable.h"
#include "autograd/ops/side_copy.h"
#include "autograd/ops/update.h"
#include "trainer/data_parallel/backward_pass.h"
#include "trainer/data_parallel/units.h"

namespace tessera {
namespace {

bool NeedsGradient(const Tensors& tensors) {
  return std::ranges::any_of(tensors,
                             [](const at::Tensor& x) { return x.defined() && x.requires_grad(); });
}

Tensors CallBound(const Units& units, size_t unit,
                  const std::function<Tensors(const Tensors&)>& body, const Tensors& inputs) {
  const std::vector<size_t>& parts = units.parts_of_unit[unit];
  std::vector<std::shared_ptr<void>> interceptions;
  const absl::Cleanup unbind = [&] {
    interceptions.clear();
    for (const size_t part : parts) units.parts[part].bucket->Unbind();
  };
  for (const size_t part : parts) {
    units.parts[part].bucket->Bind();
    interceptions.push_back(units.parts[part].reducer->Intercept());
  }
  Tensors outputs = body(inputs);
  for (at::Tensor& output : outputs) {
    const auto backs = [&](size_t part) { return units.parts[part].bucket->Backs(output); };
    if (output.defined() && std::ranges::any_of(parts, backs)) output = output.clone();
  }
  return outputs;
}

}  // namespace

DataParallelEngine::Pass::Pass(std::shared_ptr<Units> units, const PassOptions& options)
    : units_(std::move(units)), backward_(std::make_shared<BackwardPass>(units_, options)) {}

Tensors DataParallelEngine::Pass::Run(size_t unit,
                                      const std::function<Tensors(const Tensors&)>& body,
                                      const Tensors& inputs, bool defers) {
  const size_t count = units_->parts_of_unit.size();
  TORCH_CHECK(unit < count, "There is no unit ", unit, " among ", count);
  const std::vector<size_t>& parts = units_->parts_of_unit[unit];
  const bool last = unit + 1 == count;

  const DataParallelOptions& options = units_->options;
  const size_t ahead = std::min<size_t>(options.forward_prefetch, count - 1 - unit);
  for (size_t i = 0; i <= ahead; ++i) units_->StartGather(units_->parts_of_unit[unit + i]);

  const at::Tensor start = MarkStart();
  Tensors outputs = CallBound(*units_, unit, body, inputs);

  const auto trainable = [this](size_t part) { return units_->parts[part].bucket->IsTrainable(); };
  const bool goes_back =
      at::GradMode::is_enabled() &&
      (std::ranges::any_of(parts, trainable) || NeedsGradient(inputs) || NeedsGradient(outputs));
  std::set<size_t> soon;
  for (size_t i = 1; !last && i <= std::max<size_t>(ahead, 1); ++i) {
    soon.insert(units_->parts_of_unit[unit + i].begin(), units_->parts_of_unit[unit + i].end());
  }
  // The last unit keeps its gathered weights, because its backward comes next.
  std::vector<size_t> done;
  for (const size_t part : parts) {
    if (!soon.contains(part) && (!goes_back || (!last && !units_->KeepsGathered(part)))) {
      done.push_back(part);
    }
  }
  units_->Release(done);
  return goes_back ? MarkEnd(backward_->Record(unit, defers), start, std::move(outputs)) : outputs;
}

void DataParallelEngine::Pass::RunDeferred() const { backward_->RunDeferred(); }

// Returns an empty tensor whose autograd node tells the BackwardPass that a call's backward is
// done.
at::Tensor DataParallelEngine::Pass::MarkStart() const {
  const at::Tensor anchor = at::empty({0}, units_->device()).requires_grad_();
  return Differentiable("UnitStart", {anchor}, {anchor}, {}, [pass = backward_](const Backward&) {
    pass->Leave();
    return Tensors(1);
  })[0];
}

// Passes the outputs through an autograd node that tells the BackwardPass when their gradients
// arrive. The node also has an edge to `start`, so both nodes run even on a rank that used no
// parameter.
Tensors DataParallelEngine::Pass::MarkEnd(size_t call, const at::Tensor& start,
                                          Tensors outputs) const {
  Tensors hooked = FloatingAmong(outputs);
  hooked = Differentiable("UnitEnd", Joined(hooked, {start}), hooked, {},
                          [pass = backward_, call](const Backward& in) {
                            pass->Enter(call);
                            Tensors gradients = in.grads;
                            gradients.emplace_back();
                            return gradients;
                          });
  return WithFloatingReplaced(std::move(outputs), hooked);
}

DataParallelEngine::DataParallelEngine(const torch::nn::Module& module,
                                       const std::vector<Tensors>& units, DataParallelGroups groups,
                                       const DataParallelOptions& options)
    : units_(std::make_shared<Units>(module, units, std::move(groups), options)) {}

DataParallelEngine::Pass DataParallelEngine::StartPass(const PassOptions& options) const {
  if (!units_->interleaves) units_->ResetGatheredWeights();
  return {units_, options};
}

void DataParallelEngine::BeginInterleaving() const {
  units_->ResetGatheredWeights();
  units_->interleaves = true;
}

void DataParallelEngine::EndInterleaving() const {
  const at::NoGradGuard no_grad;
  units_->interleaves = false;
  units_->FinishAllReduceScatters(/*syncs=*/false);
  std::vector<size_t> trainable;
  for (size_t part = 0; part < units_->parts.size(); ++part) {
    units_->parts[part].bucket->Release();
    if (!units_->parts[part].bucket->IsTrainable()) continue;
    units_->parts[part].reducer->StartSync();
    trainable.push_back(part);
  }
  units_->Deliver(trainable, {});
}

void DataParallelEngine::ClipAndSetAside(double max_norm, double factor, Kernels kernels) const {
  const at::NoGradGuard no_grad;
  const Group& model = units_->groups.model;
  std::vector<std::pair<Reducer*, at::Tensor>> gradients;
  std::map<int64_t, Tensors> by_parts;
  for (const auto& [bucket, reducer, in_fp8] : units_->parts) {
    if (!bucket->IsTrainable()) continue;
    const at::Tensor& flat = gradients.emplace_back(reducer.get(), reducer->TakeDeposits()).second;
    for (const Bucket::Slot& slot : bucket->slots()) {
      if (slot.place.size() == 0) continue;
      by_parts[slot.parameter.sharding.NumParts()].push_back(Bucket::InWhole(flat, slot));
    }
  }
  const at::Tensor sum = at::zeros({}, at::device(device()).dtype(at::kDouble));
  for (const auto& [parts, some] : by_parts) {
    sum.add_(ops::SumOfSquares(some, kernels), static_cast<double>(parts) / model.size());
  }
  model.AllReduce(sum);
  const at::Tensor scale = ops::ClipFactor(sum.sqrt() * factor, max_norm);
  for (const auto& [reducer, flat] : gradients) reducer->SetAside(flat.mul_(scale));
}

void DataParallelEngine::ReduceSetAside() const {
  const at::NoGradGuard no_grad;
  for (size_t part = 0; part < units_->parts.size(); ++part) {
    if (!units_->parts[part].bucket->IsTrainable()) continue;
    units_->parts[part].reducer->DepositSetAside();
    units_->StartReduceScatters({part}, /*syncs=*/true);
  }
  units_->FinishAllReduceScatters(/*syncs=*/true);
  units_->Deliver(std::exchange(units_->syncing, {}), {});
}

std::vector<Parameter> DataParallelEngine::parameters() const {
  std::vector<Parameter> held;
  for (const Units::Part& part : units_->parts) {
    for (const Bucket::Slot& slot : part.bucket->slots()) held.push_back(slot.parameter);
  }
  return held;
}

std::vector<ShardPlacement> DataParallelEngine::placements() const {
  std::vector<ShardPlacement> all;
  for (const Units::Part& part : units_->parts) {
    for (const Bucket::Slot& slot : part.bucket->slots()) {
      all.push_back({part.reducer->groups(), slot.place, part.bucket->size()});
    }
  }
  return all;
}

const DataParallelGroups& DataParallelEngine::groups() const { return units_->groups; }

at::Device DataParallelEngine::device() const { return units_->device(); }

void DataParallelEngine::DropGradients() const {
  units_->running.reset();
  units_->scattering = units_->landing = units_->syncing = {};
  for (const Units::Part& part : units_->parts) {
    part.bucket->Unbind();
    part.bucket->Release();
    part.reducer->Discard();
    for (const Bucket::Slot& slot : part.bucket->slots())
      slot.parameter.tensor.mutable_grad().reset();
  }
}

Tensors DataParallelEngine::RoundedWeights() const {
  Tensors views;
  for (const Units::Part& part : units_->parts) {
    const at::Tensor& rounded = part.bucket->rounded();
    for (const Bucket::Slot& slot : part.bucket->slots()) {
      views.push_back(rounded.defined() ? part.bucket->InShard(rounded, slot) : rounded);
    }
  }
  return views;
}

void DataParallelEngine::UpdateWeights(const std::function<void()>& update) const {
  for (const Units::Part& part : units_->parts) part.bucket->RefreshRounded();
  const ops::OnHost simulated(units_->options.cpu_offload);
  update();
  for (const Units::Part& part : units_->parts) part.bucket->MarkRoundedCurrent();
}

at::Tensor DataParallelEngine::GradientNorm(Kernels kernels) const {
  const DataParallelGroups& groups = units_->groups;
  // Each rank that holds a copy of a shard contributes an equal fraction of its sum of squares.
  std::map<double, Tensors> by_share;
  for (const Units::Part& part : units_->parts) {
    const DataParallelGroups& own = part.reducer->groups();
    const double share = (units_->ReplicasAreAlike() ? groups.replicate.size() : 1.0) /
                         own.replicate.size() / own.model.size();
    for (const Bucket::Slot& slot : part.bucket->slots()) {
      const at::Tensor& gradient = slot.parameter.tensor.grad();
      if (gradient.defined() && gradient.numel() > 0) {
        by_share[share * static_cast<double>(slot.parameter.sharding.NumParts())].push_back(
            gradient);
      }
    }
  }
  const at::Tensor sum = at::zeros({}, at::device(device()).dtype(at::kDouble));
  for (const auto& [share, gradients] : by_share) {
    const ops::OnHost simulated(units_->options.cpu_offload);
    sum.add_(ops::SumOfSquares(gradients, kernels), share);
  }
  units_->ReduceOverModel(sum, ReduceOp::kSum);
  groups.pipeline.AllReduce(sum);
  return sum.sqrt();
}

void DataParallelEngine::VisitWhole(
    Quantity quantity,
    const std::function<void(const Parameter&, const at::Tensor&)>& visit) const {
  const at::NoGradGuard no_grad;
  for (const Units::Part& part : units_->parts) {
    const Bucket& bucket = *part.bucket;
    const at::Tensor shard = at::zeros_like(bucket.master());
    for (const Bucket::Slot& slot : bucket.slots()) {
      const at::Tensor& source =
          quantity == Quantity::kWeights ? slot.resting : slot.parameter.tensor.grad();
      if (source.defined()) bucket.InShard(shard, slot).copy_(source);
    }
    const at::Tensor flat = bucket.shard().AllGather(shard, 0, bucket.size());
    for (const Bucket::Slot& slot : bucket.slots()) {
      visit(slot.parameter, slot.parameter.sharding.Whole(Bucket::InWhole(flat, slot)));
    }
  }
}

Shards DataParallelEngine::State() const {
  SyncBuffers();
  Shards shards = units_->buffers;
  for (const Units::Part& part : units_->parts) {
    for (const Bucket::Slot& slot : part.bucket->slots()) {
      shards.push_back(part.bucket->ShardOf(slot));
    }
  }
  return shards;
}

std::vector<std::string> DataParallelEngine::DescribeBuckets() const {
  std::vector<std::string> lines;
  for (const Units::Part& part : units_->parts) {
    const Bucket& bucket = *part.bucket;
    lines.push_back(c10::str(
        bucket.slots()[0].parameter.name,
        bucket.slots().size() > 1 ? c10::str(" and ", bucket.slots().size() - 1, " more") : "",
        ": ", bucket.size(), " elements of ", c10::getDtypeNames(bucket.compute_dtype()).first,
        " over ", bucket.shard().size(), " of ",
        bucket.shard().size() * part.reducer->groups().replicate.size(), " ranks, resting on ",
        bucket.master().device(), part.in_fp8 ? ", gathered in fp8" : "",
        bucket.IsTrainable() ? "" : ", frozen"));
  }
  return lines;
}

void DataParallelEngine::SyncBuffers() const { units_->SyncBuffers(); }

}  // namespace tessera
