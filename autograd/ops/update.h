// The optimizer's ops: the gradient norm, clipping, AdamW and the elementwise parts of Muon. They
// are outside autograd, and never make the host wait for a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "autograd/ops/ops.h"

namespace tessera::ops {

// The sum of squares over all the tensors, as a float64 scalar. `tensors` must not be empty.
at::Tensor SumOfSquares(const std::vector<at::Tensor>& tensors, Kernels kernels);

// The factor that clips gradients of this `norm` to `max_norm`, as in PyTorch's clip_grad_norm_.
at::Tensor ClipFactor(const at::Tensor& norm, double max_norm);

struct AdamWStep {
  int64_t number = 1;  // From 1.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  // Scalars on the weights' device.
  at::Tensor gradient_scale;  // Float64. Multiplies each gradient as it is read.
  at::Tensor skip;            // If it is true, nothing is updated.
};

// The four tensors at one index have the same shape and dtype, except that the gradient's dtype may
// be narrower.
struct AdamWTensors {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> mean_squares;
  // Optional low-precision copies of the weights, which the update refreshes. The vector is empty,
  // or has one tensor per weight, which may be undefined.
  std::vector<at::Tensor> rounded;
};

// Updates the weights and both moments.
void AdamWUpdate(const AdamWStep& step, const AdamWTensors& tensors, Kernels kernels);

struct MuonStep {
  double learning_rate = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  at::Tensor gradient_scale;  // As in AdamWStep.
  at::Tensor skip;
};

// Updates `momentum`, and returns the direction to orthogonalize, in `dtype`.
at::Tensor UpdateMomentum(const MuonStep& step, const at::Tensor& gradient,
                          const at::Tensor& momentum, at::ScalarType dtype, Kernels kernels);

// Decays `weight`, and moves it against `scale` times `direction`. Refreshes `rounded`, unless that
// is undefined.
void Descend(const MuonStep& step, const at::Tensor& direction, double scale,
             const at::Tensor& weight, const at::Tensor& rounded, Kernels kernels);

}  // namespace tessera::ops
