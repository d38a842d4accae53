// Runs any Optimizer over this rank's shards of a model's parameters. It sorts them into parameter
// groups, clips the gradients, and owns the optimizer's state.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "models/sharded_module.h"
#include "parallel/shard.h"
#include "trainer/optimizer/held_parameter.h"
#include "trainer/optimizer/moving_average.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

// In a checkpoint, the names of an optimizer's state begin with this.
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";

struct ParameterGroup {
  std::string pattern;
  std::optional<double> weight_decay;
  double learning_rate_scale = 1;
  // These two are for whoever builds the model, and chooses the parameters' optimizers.
  std::optional<bool> frozen;
  std::optional<bool> uses_muon;
};

struct UpdateOptions {
  const ParameterGroup* GroupOf(const std::string& name) const;  // Null if none matches.
  // It is an error if a group gets no parameter or, unless it freezes, no trainable one.
  absl::Status CheckGroups(const std::vector<Parameter>& parameters) const;

  double weight_decay = 0;             // For parameters of two dims or more.
  double max_grad_norm = 0;            // 0 for no clipping.
  std::vector<ParameterGroup> groups;  // A parameter belongs to the first that matches its name.
  bool has_bfloat16_state = false;
  uint64_t seed = 0;     // For rounding that state.
  double ema_decay = 0;  // 0 for no moving average of the weights.
};

class ShardedOptimizer {
 public:
  // Frozen parameters are left out. Those with the same optimizer must share its pointer.
  ShardedOptimizer(std::vector<HeldParameter> parameters, const UpdateOptions& options);
  ShardedOptimizer(ShardedOptimizer&&) = default;

  // Clips the gradients, updates the weights, and frees the gradients. Both tensors are scalars:
  // the norm of the whole model's gradient in float64, and a bool that, if true, leaves the weights
  // and the state unchanged.
  void Step(double learning_rate, const at::Tensor& grad_norm, const at::Tensor& skip);

  const std::optional<MovingAverage>& average() const { return average_; }

  std::vector<at::Tensor> StateTensors() const;
  // The number of calls of Step, including the skipped ones.
  int64_t steps() const { return *steps_.data_ptr<int64_t>(); }
  void set_steps(int64_t steps) { steps_.fill_(steps); }

  // For checkpoints: the step count, and the optimizer state of each of `weights`, sharded like
  // that weight.
  Shards StateFor(const Shards& weights) const;

 private:
  // The parameters of one call of Optimizer::Step.
  struct Alike {
    std::shared_ptr<Optimizer> optimizer;
    double weight_decay;
    double learning_rate_scale;
    std::vector<ParameterUpdate> updates;  // Their gradients are undefined between steps.
  };

  std::vector<HeldParameter> parameters_;  // The updates point into it.
  double max_grad_norm_;
  bool has_bfloat16_state_;
  std::vector<Alike> groups_;
  std::optional<MovingAverage> average_;
  at::Tensor steps_;  // On the CPU.
};

}  // namespace tessera
