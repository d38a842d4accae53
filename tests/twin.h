// Holds the fast form of an operation to its ATen twin in float64, in its result and gradients.
#pragma once

#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"

namespace tessera {

using Operation = std::function<at::Tensor(const Tensors&, Kernels)>;

// The bound is so many roundings to bfloat16, or a few in float32, of the largest value.
void ExpectTwinIn(at::ScalarType dtype, const Operation& operation, const Tensors& values,
                  double roundings = 1);

}  // namespace tessera
