// An exponential moving average of this rank's shards of the weights.
//
// It is corrected for its start, as Adam's moments are: after t updates it is a weighted mean of
// those t sets of weights alone, so the initial weights do not linger in a short run.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <string>
#include <vector>

#include "parallel/shard.h"

namespace tessera {

class MovingAverage {
 public:
  // The name under which checkpoints hold a weight's average.
  static std::string NameOf(const std::string& weight) { return "optimizer/average/" + weight; }

  // There must be at least one weight. Until the first Add, the averages equal the weights.
  MovingAverage(std::vector<at::Tensor> weights, double decay);

  // Takes in the current weights, unless `skip`, a bool scalar on their device, is true.
  void Add(const at::Tensor& skip) const;

  // Exchanges the values of the weights and their averages.
  void Swap() const;

  // For a job that has loaded `state` but for the tensors named in `missing`: sets each missing
  // average to its weight.
  void Restart(const Shards& state, const std::set<std::string>& missing) const;

  const std::vector<at::Tensor>& tensors() const { return averages_; }
  // For checkpoints: the average of each of `weights` that has one, sharded like that weight.
  Shards StateFor(const Shards& weights) const;

 private:
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> averages_;
  double decay_;
  at::Tensor mass_;  // 1 - decay^t, as a float64 scalar.
};

}  // namespace tessera
