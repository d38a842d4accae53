#include "trainer/optimizer/sharded_optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "autograd/ops/update.h"
#include "base/name_patterns.h"
#include "parallel/status.h"

namespace tessera {
namespace {

void Apply(Optimizer& optimizer, const OptimizerStep& step, std::vector<ParameterUpdate> updates) {
  if (optimizer.is_fused()) return optimizer.Step(step, updates);
  for (ParameterUpdate& update : updates) {
    update.gradient = update.gradient.to(update.weight.dtype()).mul_(step.gradient_scale);
  }
  optimizer.Step(step, updates);
  for (const ParameterUpdate& update : updates) {
    if (update.rounded.defined()) update.rounded.copy_(update.weight);
  }
}

// Widens the state a piece at a time, so that the wide copy takes little memory.
void ApplyWidened(Optimizer& optimizer, const OptimizerStep& step, const ParameterUpdate& whole) {
  const int64_t most = whole.weight.is_cpu() ? 1 << 18 : 1 << 25;
  const std::vector<std::string> names = optimizer.StateNames();
  const at::Tensor gradient = whole.gradient.contiguous();
  for (const Range range : Chunks({0, whole.weight.numel()}, most)) {
    const auto part = [&](const at::Tensor& x) {
      return x.defined() ? x.detach().view(-1).slice(0, range.begin, range.end) : x;
    };
    ParameterUpdate piece{part(whole.weight), part(gradient), {}, part(whole.rounded)};
    for (const at::Tensor& state : whole.state) {
      piece.state.push_back(part(state).to(whole.weight.dtype()));
    }
    Apply(optimizer, step, {piece});
    for (size_t i = 0; i < names.size(); ++i) {
      part(whole.state[i])
          .copy_(whole.held->RoundState(piece.state[i], names[i], step.number, range));
    }
  }
}

}  // namespace

const ParameterGroup* UpdateOptions::GroupOf(const std::string& name) const {
  const auto group = std::ranges::find_if(
      groups, [&](const ParameterGroup& candidate) { return Matches(candidate.pattern, name); });
  return group == groups.end() ? nullptr : &*group;
}

absl::Status UpdateOptions::CheckGroups(const std::vector<Parameter>& parameters) const {
  std::set<const ParameterGroup*> used;
  for (const Parameter& parameter : parameters) {
    const ParameterGroup* const group = GroupOf(parameter.name);
    if (group != nullptr && (parameter.tensor.requires_grad() || group->frozen == true)) {
      used.insert(group);
    }
  }
  for (const ParameterGroup& group : groups) {
    if (used.contains(&group)) continue;
    return BadInput("optimizer.groups has the pattern \"", group.pattern,
                    "\", which matches no trainable parameter that an earlier group has left.",
                    parameters.empty() ? "" : " The names are such as " + parameters[0].name + ".");
  }
  return absl::OkStatus();
}

ShardedOptimizer::ShardedOptimizer(std::vector<HeldParameter> parameters,
                                   const UpdateOptions& options)
    : parameters_(std::move(parameters)),
      max_grad_norm_(options.max_grad_norm),
      has_bfloat16_state_(options.has_bfloat16_state),
      steps_(at::zeros({}, at::kLong)) {
  std::vector<at::Tensor> trained;
  for (HeldParameter& held : parameters_) {
    const Parameter& parameter = held.parameter;
    if (!parameter.tensor.requires_grad()) continue;
    held.seed = options.seed;
    ParameterUpdate update{.weight = parameter.tensor,
                           .state = std::vector<at::Tensor>(held.optimizer->StateNames().size()),
                           .rounded = held.rounded,
                           .held = &held};
    for (at::Tensor& state : update.state) {
      state = at::zeros_like(parameter.tensor,
                             has_bfloat16_state_ ? at::kBFloat16 : parameter.tensor.scalar_type());
    }

    const ParameterGroup* const match = options.GroupOf(parameter.name);
    const ParameterGroup group = match != nullptr ? *match : ParameterGroup();
    const double decay = group.weight_decay.value_or(
        parameter.sharding.whole_shape().size() > 1 ? options.weight_decay : 0);
    auto alike = std::ranges::find_if(groups_, [&](const Alike& other) {
      return other.optimizer == held.optimizer && other.weight_decay == decay &&
             other.learning_rate_scale == group.learning_rate_scale;
    });
    if (alike == groups_.end()) {
      alike = groups_.insert(alike, {held.optimizer, decay, group.learning_rate_scale});
    }
    alike->updates.push_back(std::move(update));
    trained.push_back(parameter.tensor);
  }
  if (options.ema_decay > 0 && !trained.empty()) average_.emplace(trained, options.ema_decay);
}

void ShardedOptimizer::Step(double learning_rate, const at::Tensor& grad_norm,
                            const at::Tensor& skip) {
  const at::NoGradGuard no_grad;
  const at::Tensor clip =
      max_grad_norm_ > 0 ? ops::ClipFactor(grad_norm, max_grad_norm_) : at::ones_like(grad_norm);
  const at::Device device = groups_.empty() ? skip.device() : groups_[0].updates[0].weight.device();
  OptimizerStep step{.number = ++*steps_.data_ptr<int64_t>(),
                     .gradient_scale = clip.to(device),
                     .skip = skip.to(device)};
  for (const auto& [optimizer, weight_decay, learning_rate_scale, all] : groups_) {
    std::vector<ParameterUpdate> updates;
    for (const ParameterUpdate& update : all) {
      if (!update.weight.grad().defined() && optimizer->is_elementwise()) continue;
      updates.emplace_back(update).gradient = std::exchange(update.weight.mutable_grad(), {});
    }
    if (updates.empty() || (!optimizer->is_fused() && !skip.is_meta() && skip.item<bool>())) {
      continue;
    }
    step.weight_decay = weight_decay;
    step.learning_rate = learning_rate * learning_rate_scale;
    if (has_bfloat16_state_ && optimizer->is_elementwise()) {
      for (const ParameterUpdate& update : updates) ApplyWidened(*optimizer, step, update);
    } else {
      Apply(*optimizer, step, std::move(updates));
    }
  }
  if (average_) average_->Add(step.skip);
}

std::vector<at::Tensor> ShardedOptimizer::StateTensors() const {
  std::vector<at::Tensor> tensors = average_ ? average_->tensors() : std::vector<at::Tensor>();
  for (const Alike& group : groups_) {
    for (const ParameterUpdate& update : group.updates) {
      tensors.insert(tensors.end(), update.state.begin(), update.state.end());
    }
  }
  return tensors;
}

Shards ShardedOptimizer::StateFor(const Shards& weights) const {
  std::map<const void*, const ParameterUpdate*> by_weight;
  for (const Alike& group : groups_) {
    for (const ParameterUpdate& update : group.updates) {
      by_weight[update.weight.unsafeGetTensorImpl()] = &update;
    }
  }
  Shards shards = {Shard::Whole(absl::StrCat(kOptimizerPrefix, "step"), steps_)};
  for (const auto& [name, region, weight] : weights) {
    const auto found = by_weight.find(weight.unsafeGetTensorImpl());
    if (found == by_weight.end()) continue;
    const ParameterUpdate& update = *found->second;
    for (size_t i = 0; const std::string& state : update.held->optimizer->StateNames()) {
      shards.push_back(
          {absl::StrCat(kOptimizerPrefix, state, "/", name), region, update.state[i++]});
    }
  }
  if (average_) std::ranges::move(average_->StateFor(weights), std::back_inserter(shards));
  return shards;
}

}  // namespace tessera
