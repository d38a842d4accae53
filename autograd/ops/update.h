// The passes that an optimizer makes over tensors. They are outside autograd, and never make the
// host wait for a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "autograd/ops/ops.h"

namespace tessera::ops {

// Over all the tensors, of which there must be one, as a float64 scalar.
at::Tensor SumOfSquares(const std::vector<at::Tensor>& tensors, Kernels kernels);

// What brings gradients of this `norm` down to `max_norm`, as PyTorch's clip_grad_norm_ has it.
at::Tensor ClipFactor(const at::Tensor& norm, double max_norm);

struct AdamWStep {
  int64_t number = 1;  // From 1.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  // Scalars on the weights' device.
  at::Tensor gradient_scale;  // Float64. It is applied to the gradient as that is read.
  at::Tensor skip;            // If it is true, nothing is updated.
};

// The four tensors at one index have one shape and dtype, but that a gradient's may be narrower.
struct AdamWTensors {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> mean_squares;
  // Empty, or for each weight an undefined tensor or a narrower copy, which is kept up to date.
  std::vector<at::Tensor> rounded;
};

// Updates the weights and both moments.
void AdamWUpdate(const AdamWStep& step, const AdamWTensors& tensors, Kernels kernels);

}  // namespace tessera::ops
