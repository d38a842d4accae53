// Holds the fast form of an operation to its ATen reference in float64, in its result and
// gradients.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"

namespace tessera {

using Operation = std::function<at::Tensor(const Tensors&, Kernels)>;

// Within `precision` times the largest finite value of `exact`, however small that is. Where
// `exact` is infinite or NaN it must be the same, and nowhere else.
testing::AssertionResult IsNearReference(const at::Tensor& actual, const at::Tensor& exact,
                                         double precision);

// The bound is so many roundings to bfloat16, or a few in float32, of the largest value.
void ExpectReferenceIn(at::ScalarType dtype, const Operation& operation, const Tensors& values,
                       double roundings = 1);

}  // namespace tessera
