// Checks an op's fast implementation against its ATen reference in float64, in both its result and
// its gradients.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"

namespace tessera {

using Operation = std::function<at::Tensor(const Tensors&, Kernels)>;

// Whether the error is within `precision` times the largest finite magnitude in `exact`, however
// small that is. `actual` must have infinities and NaNs exactly where `exact` has them.
testing::AssertionResult IsNearReference(const at::Tensor& actual, const at::Tensor& exact,
                                         double precision);

// Runs `operation` on `values` in `dtype`, and compares it with the reference. The tolerance,
// relative to the largest value, is `roundings` roundings in bfloat16, or a few in float32.
void ExpectReferenceIn(at::ScalarType dtype, const Operation& operation, const Tensors& values,
                       double roundings = 1);

}  // namespace tessera
