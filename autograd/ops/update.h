// The passes that an optimizer makes over a tensor. They are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/ops/ops.h"

namespace tessera::ops {

// A float64 scalar.
at::Tensor SumOfSquares(const at::Tensor& x, Kernels kernels);

struct AdamWStep {
  int64_t number = 1;  // From 1.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // Applied to the gradient as it is read.
};

// Updates the weight and both moments. All four tensors have one shape and dtype.
void AdamWUpdate(const AdamWStep& step, const at::Tensor& weight, const at::Tensor& gradient,
                 const at::Tensor& mean, const at::Tensor& mean_square, Kernels kernels);

}  // namespace tessera::ops
