#include "trainer/optimizer/adamw.h"

#include <ATen/ATen.h>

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

void AdamW::Step(double learning_rate, const at::Tensor& grad_norm, const at::Tensor& skip) {
  const at::Tensor clip = options_.max_grad_norm > 0
                              ? ops::ClipFactor(grad_norm, options_.max_grad_norm)
                              : at::ones_like(grad_norm);
  ops::AdamWStep step{.number = ++steps_,
                      .learning_rate = learning_rate,
                      .beta1 = options_.beta1,
                      .beta2 = options_.beta2,
                      .epsilon = options_.epsilon,
                      .gradient_scale = clip,
                      .skip = skip};
  for (const bool decays : {false, true}) {
    ops::AdamWTensors tensors;
    for (const State& state : states_) {
      if (state.decays != decays || !state.weight.grad().defined()) continue;
      tensors.weights.push_back(state.weight);
      tensors.gradients.push_back(std::exchange(state.weight.mutable_grad(), {}));
      tensors.means.push_back(state.mean);
      tensors.mean_squares.push_back(state.mean_square);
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

}  // namespace tessera
