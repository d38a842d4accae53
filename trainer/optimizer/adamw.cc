#include "trainer/optimizer/adamw.h"

#include "autograd/ops/update.h"

namespace tessera {

void AdamW::Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) {
  ops::AdamWTensors tensors;
  for (const ParameterUpdate& update : updates) {
    tensors.weights.push_back(update.weight);
    tensors.gradients.push_back(update.gradient);
    tensors.means.push_back(update.state[0]);
    tensors.mean_squares.push_back(update.state[1]);
    tensors.rounded.push_back(update.rounded);
  }
  ops::AdamWUpdate({.number = step.number,
                    .learning_rate = step.learning_rate,
                    .beta1 = options_.beta1,
                    .beta2 = options_.beta2,
                    .epsilon = options_.epsilon,
                    .weight_decay = step.weight_decay,
                    .gradient_scale = step.gradient_scale,
                    .skip = step.skip},
                   tensors, options_.kernels);
}

}  // namespace tessera
