#include "trainer/optimizer/sharded_optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "autograd/ops/update.h"
#include "base/name_patterns.h"
#include "parallel/status.h"

namespace tessera {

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

ShardedOptimizer::ShardedOptimizer(std::shared_ptr<Optimizer> optimizer,
                                   const std::vector<Parameter>& parameters,
                                   const UpdateOptions& options,
                                   const std::vector<at::Tensor>& rounded)
    : optimizer_(std::move(optimizer)),
      max_grad_norm_(options.max_grad_norm),
      steps_(at::zeros({}, at::kLong)) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    if (!parameter.tensor.requires_grad()) continue;
    ParameterUpdate update{.weight = parameter.tensor,
                           .state = std::vector<at::Tensor>(optimizer_->StateNames().size()),
                           .rounded = rounded.empty() ? at::Tensor() : rounded.at(i)};
    for (at::Tensor& state : update.state) state = at::zeros_like(parameter.tensor);

    const ParameterGroup* const match = options.GroupOf(parameter.name);
    const ParameterGroup group = match != nullptr ? *match : ParameterGroup();
    const double decay = parameter.sharding.whole_shape().size() > 1 ? options.weight_decay : 0;
    groups_[{group.weight_decay.value_or(decay), group.learning_rate_scale}].push_back(
        std::move(update));
  }
}

void ShardedOptimizer::Step(double learning_rate, const at::Tensor& grad_norm,
                            const at::Tensor& skip) {
  const at::Tensor clip =
      max_grad_norm_ > 0 ? ops::ClipFactor(grad_norm, max_grad_norm_) : at::ones_like(grad_norm);
  const at::Device device =
      groups_.empty() ? skip.device() : groups_.begin()->second[0].weight.device();
  OptimizerStep step{.number = ++*steps_.data_ptr<int64_t>(),
                     .gradient_scale = clip.to(device),
                     .skip = skip.to(device)};
  const bool is_fused = optimizer_->is_fused();
  const bool skips = !is_fused && !skip.is_meta() && skip.item<bool>();
  for (const auto& [settings, group] : groups_) {
    std::vector<ParameterUpdate> updates;
    for (const ParameterUpdate& update : group) {
      if (!update.weight.grad().defined()) continue;
      updates.emplace_back(update).gradient = std::exchange(update.weight.mutable_grad(), {});
    }
    if (skips || updates.empty()) continue;
    step.weight_decay = settings.first;
    step.learning_rate = learning_rate * settings.second;
    const at::NoGradGuard no_grad;
    is_fused ? optimizer_->Step(step, updates) : StepUnfused(step, std::move(updates));
  }
}

void ShardedOptimizer::StepUnfused(const OptimizerStep& step,
                                   std::vector<ParameterUpdate> updates) const {
  for (ParameterUpdate& update : updates) {
    update.gradient = update.gradient.to(update.weight.dtype()).mul_(step.gradient_scale);
  }
  optimizer_->Step(step, updates);
  for (const ParameterUpdate& update : updates) {
    if (update.rounded.defined()) update.rounded.copy_(update.weight);
  }
}

std::vector<at::Tensor> ShardedOptimizer::StateTensors() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [settings, group] : groups_) {
    for (const ParameterUpdate& update : group) {
      tensors.insert(tensors.end(), update.state.begin(), update.state.end());
    }
  }
  return tensors;
}

Shards ShardedOptimizer::StateFor(const Shards& weights) const {
  std::map<const void*, const ParameterUpdate*> by_weight;
  for (const auto& [settings, group] : groups_) {
    for (const ParameterUpdate& update : group) {
      by_weight[update.weight.unsafeGetTensorImpl()] = &update;
    }
  }
  const std::vector<std::string> names = optimizer_->StateNames();
  Shards shards = {Shard::Whole(absl::StrCat(kOptimizerPrefix, "step"), steps_)};
  for (const auto& [name, region, weight] : weights) {
    const auto found = by_weight.find(weight.unsafeGetTensorImpl());
    for (size_t i = 0; found != by_weight.end() && i < names.size(); ++i) {
      shards.push_back(
          {absl::StrCat(kOptimizerPrefix, names[i], "/", name), region, found->second->state[i]});
    }
  }
  return shards;
}

}  // namespace tessera
