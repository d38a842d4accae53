#include "trainer/optimizer/moving_average.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <map>
#include <utility>

namespace tessera {

MovingAverage::MovingAverage(std::vector<at::Tensor> weights, double decay)
    : weights_(std::move(weights)),
      decay_(decay),
      mass_(at::zeros({}, at::device(weights_.at(0).device()).dtype(at::kDouble))) {
  averages_.reserve(weights_.size());
  for (const at::Tensor& weight : weights_) averages_.push_back(weight.detach().clone());
}

void MovingAverage::Add(const at::Tensor& skip) const {
  const at::NoGradGuard no_grad;
  const at::Tensor mass = mass_ * decay_ + (1 - decay_);
  const at::Tensor rate = (mass.reciprocal() * (1 - decay_)).masked_fill_(skip, 0);
  mass_.copy_(at::where(skip, mass_, mass));
  at::Tensor cast = rate;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (cast.dtype() != weights_[i].dtype()) cast = rate.to(weights_[i].dtype());
    averages_[i].lerp_(weights_[i], cast);
  }
}

void MovingAverage::Swap() const {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const at::Tensor weight = weights_[i].clone();
    weights_[i].copy_(averages_[i]);
    averages_[i].copy_(weight);
  }
}

void MovingAverage::Restart(const Shards& state, const std::set<std::string>& missing) const {
  const at::NoGradGuard no_grad;
  for (const Shard& weight : state) {
    if (!missing.contains(NameOf(weight.name))) continue;
    StateFor({weight}).back().values.copy_(weight.values);
  }
}

Shards MovingAverage::StateFor(const Shards& weights) const {
  std::map<const void*, const Shard*> by_tensor;
  for (const Shard& weight : weights) by_tensor[weight.values.unsafeGetTensorImpl()] = &weight;
  Shards shards = {Shard::Whole("optimizer/average_mass", mass_)};
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto found = by_tensor.find(weights_[i].unsafeGetTensorImpl());
    if (found == by_tensor.end()) continue;
    shards.push_back({NameOf(found->second->name), found->second->region, averages_[i]});
  }
  return shards;
}

}  // namespace tessera
