// An input for each op that has fast forms, on which a form can be held to the reference or timed.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"

namespace tessera {

struct OpCase {
  std::vector<std::vector<int64_t>> shapes;  // Of its inputs, which are standard normal.
  // It changes no input. Those of its results that need a gradient are differentiated.
  std::function<Tensors(const Tensors&, Kernels)> run;
  bool is_differentiable = true;
  bool is_exact = false;
  double flops = 0;  // Of forward and backward, if arithmetic bounds the op.
};

// With 0 `tokens` it is small, with sizes that divide by little. Otherwise it is shaped like a
// layer over about so many tokens, which must be a multiple of 1,024.
OpCase CaseFor(const ops::OpUse& use, int64_t tokens = 0);

// What the op gets in a model that computes in `dtype`.
at::ScalarType DtypeFor(ops::Op op, at::ScalarType dtype);

}  // namespace tessera
