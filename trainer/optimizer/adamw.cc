#include "trainer/optimizer/adamw.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "autograd/ops/update.h"

namespace tessera {

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options)
    : options_(options) {
  for (const Parameter& parameter : parameters) {
    const at::Tensor& weight = parameter.tensor;
    if (!weight.requires_grad()) continue;
    states_.push_back({weight, at::zeros_like(weight), at::zeros_like(weight),
                       parameter.sharding.whole_shape().size() > 1});
  }
}

void AdamW::Step(double learning_rate, double grad_norm) {
  // The 1e-6 is that of PyTorch's clip_grad_norm_.
  const double clip =
      options_.max_grad_norm > 0 ? std::min(1.0, options_.max_grad_norm / (grad_norm + 1e-6)) : 1;
  ops::AdamWStep step{.number = ++steps_,
                      .learning_rate = learning_rate,
                      .beta1 = options_.beta1,
                      .beta2 = options_.beta2,
                      .epsilon = options_.epsilon,
                      .gradient_scale = clip};
  for (const State& state : states_) {
    const at::Tensor gradient = std::exchange(state.weight.mutable_grad(), {});
    if (!gradient.defined()) continue;
    step.weight_decay = state.decays ? options_.weight_decay : 0;
    ops::AdamWUpdate(step, state.weight, gradient, state.mean, state.mean_square, options_.kernels);
  }
}

std::vector<at::Tensor> AdamW::Moments() const {
  std::vector<at::Tensor> moments;
  for (const State& state : states_) moments.insert(moments.end(), {state.mean, state.mean_square});
  return moments;
}

}  // namespace tessera
