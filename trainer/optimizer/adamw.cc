#include "trainer/optimizer/adamw.h"

#include <ATen/ATen.h>

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "autograd/ops/update.h"

namespace tessera {

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options,
             const std::vector<at::Tensor>& rounded)
    : options_(options), steps_(at::zeros({}, at::kLong)) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    const at::Tensor& weight = parameter.tensor;
    if (!weight.requires_grad()) continue;
    states_.push_back({weight, at::zeros_like(weight), at::zeros_like(weight),
                       rounded.empty() ? at::Tensor() : rounded.at(i),
                       parameter.sharding.whole_shape().size() > 1});
  }
}

void AdamW::Step(double learning_rate, const at::Tensor& grad_norm, const at::Tensor& skip) {
  const at::Tensor clip = options_.max_grad_norm > 0
                              ? ops::ClipFactor(grad_norm, options_.max_grad_norm)
                              : at::ones_like(grad_norm);
  const at::Device device = states_.empty() ? skip.device() : states_[0].weight.device();
  ops::AdamWStep step{.number = ++*steps_.data_ptr<int64_t>(),
                      .learning_rate = learning_rate,
                      .beta1 = options_.beta1,
                      .beta2 = options_.beta2,
                      .epsilon = options_.epsilon,
                      .gradient_scale = clip.to(device),
                      .skip = skip.to(device)};
  for (const bool decays : {false, true}) {
    ops::AdamWTensors tensors;
    for (const State& state : states_) {
      if (state.decays != decays || !state.weight.grad().defined()) continue;
      tensors.weights.push_back(state.weight);
      tensors.gradients.push_back(std::exchange(state.weight.mutable_grad(), {}));
      tensors.means.push_back(state.mean);
      tensors.mean_squares.push_back(state.mean_square);
      tensors.rounded.push_back(state.rounded);
    }
    step.weight_decay = decays ? options_.weight_decay : 0;
    ops::AdamWUpdate(step, tensors, options_.kernels);
  }
}

std::vector<at::Tensor> AdamW::Moments() const {
  std::vector<at::Tensor> moments;
  for (const State& state : states_) moments.insert(moments.end(), {state.mean, state.mean_square});
  return moments;
}

Shards AdamW::StateFor(const Shards& weights) const {
  std::map<const void*, const State*> by_weight;
  for (const State& state : states_) by_weight[state.weight.unsafeGetTensorImpl()] = &state;
  const std::string prefix(kOptimizerPrefix);
  Shards shards = {Shard::Whole(prefix + "step", steps_)};
  for (const auto& [name, region, weight] : weights) {
    const auto state = by_weight.find(weight.unsafeGetTensorImpl());
    if (state == by_weight.end()) continue;
    shards.push_back({absl::StrCat(prefix, "exp_avg/", name), region, state->second->mean});
    shards.push_back(
        {absl::StrCat(prefix, "exp_avg_sq/", name), region, state->second->mean_square});
  }
  return shards;
}

}  // namespace tessera
