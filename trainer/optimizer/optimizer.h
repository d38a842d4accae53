// The interface of an optimizer: the rule by which a gradient changes a weight.
//
//   class Sgd : public Optimizer {
//     std::vector<std::string> StateNames() const override { return {"momentum"}; }
//     void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) override {
//       for (const ParameterUpdate& p : updates) {
//         p.state[0].mul_(0.9).add_(p.gradient);
//         p.weight.mul_(1 - step.learning_rate * step.weight_decay);
//         p.weight.sub_(p.state[0], step.learning_rate);
//       }
//     }
//   };
//
// The trainer does the rest: the schedule, parameter groups, clipping, skipping a step that is not
// finite, and allocating, sharding and checkpointing the state. A rank sees only its shard of each
// parameter, cut anywhere and perhaps flat, so the rule must treat each element by itself.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tessera {

struct HeldParameter;

// The arguments that all parameters of one Step call share.
struct OptimizerStep {
  int64_t number = 1;  // Counts the updates, from 1.
  double learning_rate = 0;
  double weight_decay = 0;

  // Only for a fused optimizer. Both are scalars on the weights' device: the float64 factor that
  // clips the gradients, and a bool that, if true, means that the step must change nothing.
  at::Tensor gradient_scale;
  at::Tensor skip;
};

// This rank's shard of one parameter. The tensors have one shape, and may be empty.
struct ParameterUpdate {
  at::Tensor weight;    // The master weights, in float32 or float64. Change them in place.
  at::Tensor gradient;  // Summed over all ranks, and clipped.
  std::vector<at::Tensor> state;  // One for each of StateNames, zero before the first step.

  // Only for a fused optimizer: a copy of `weight` in the compute dtype, which the step must
  // refresh if it is defined.
  at::Tensor rounded;
  // Only for an optimizer that is not elementwise. See held_parameter.h.
  const HeldParameter* held = nullptr;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // The names of the state tensors that each parameter has. A checkpoint stores each as
  // "optimizer/NAME/PARAMETER". Whatever else the object holds is not saved.
  virtual std::vector<std::string> StateNames() const = 0;

  // Called once a step for each set of parameters that share a learning rate and a weight decay,
  // with autograd off. Parameters without a gradient are left out. `plan` calls it on tensors
  // without storage, so it must not read values on the host. If the state is stored in bfloat16, it
  // is called for a piece of one parameter at a time, with that piece's state widened.
  virtual void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) = 0;

  // A fused optimizer gets unclipped gradients in any dtype, and handles `gradient_scale`, `skip`
  // and `rounded` itself. For any other optimizer the trainer does, at the cost of two more passes
  // over memory and one GPU synchronization each step.
  virtual bool is_fused() const { return false; }

  // An optimizer that is not elementwise, such as Muon, must be fused. Its Step is a collective
  // that gets all of its parameters, even empty ones, with their state in the dtype that it is
  // stored in.
  virtual bool is_elementwise() const { return true; }
};

}  // namespace tessera
