// A test case for each op that has fast implementations (ops::Form). The cases are used to check an
// implementation against the reference, and to time it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"

namespace tessera {

struct OpCase {
  std::vector<std::vector<int64_t>> shapes;  // Of the inputs, whose values are standard normal.
  // Runs the op without modifying its inputs. The results that require a gradient are
  // differentiated.
  std::function<Tensors(const Tensors&, Kernels)> run;
  bool is_differentiable = true;
  bool is_exact = false;
  double flops = 0;  // Of forward and backward, or 0 if the op is memory-bound.
};

// With 0 `tokens` the case is small, with awkward sizes. Otherwise it is shaped like a real layer
// over about `tokens` tokens, which must be a multiple of 1,024.
OpCase CaseFor(const ops::OpUse& use, int64_t tokens = 0);

// The dtype of the op's inputs in a model that computes in `dtype`.
at::ScalarType DtypeFor(ops::Op op, at::ScalarType dtype);

}  // namespace tessera
