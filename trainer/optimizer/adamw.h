// AdamW with clipping, over whatever part of each parameter this rank holds.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "autograd/ops/ops.h"
#include "models/sharded_module.h"

namespace tessera {

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0;   // For parameters of two dims or more.
  double max_grad_norm = 0;  // 0 for no clipping.
  Kernels kernels = Kernels::kFast;
};

// The names of an optimizer's state begin so.
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";

class AdamW {
 public:
  // Frozen parameters are left out. `rounded` is empty, or has for each parameter an undefined
  // tensor or a narrower copy, which each step keeps up to date.
  AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options,
        const std::vector<at::Tensor>& rounded = {});

  // Clips, updates and drops the gradients, in one pass over each. Both tensors are scalars on the
  // weights' device: the whole model's norm in float64, and whether to leave the weights and
  // moments be.
  void Step(double learning_rate, const at::Tensor& grad_norm, const at::Tensor& skip);

  std::vector<at::Tensor> Moments() const;

  // The calls of Step, also those that were told to `skip`.
  int64_t steps() const { return *steps_.data_ptr<int64_t>(); }
  void set_steps(int64_t steps) { steps_.fill_(steps); }

  // For checkpoints: its moments, held as `weights` are, and its count of steps.
  Shards StateFor(const Shards& weights) const;

 private:
  struct State {
    at::Tensor weight;
    at::Tensor mean;
    at::Tensor mean_square;
    at::Tensor rounded;
    bool decays;
  };

  AdamWOptions options_;
  std::vector<State> states_;
  at::Tensor steps_;  // On the CPU.
};

}  // namespace tessera
