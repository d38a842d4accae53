// The delta rule as matmuls that are batched over all chunks, and one scan that carries the state
// from chunk to chunk. The scan is a kernel on a GPU, so the launches do not grow with the
// sequence.
#pragma once

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"

namespace tessera::ops {

// `inputs` are the six of DeltaRuleInputs, all defined and none empty. Returns the output and the
// last state. Unless `form` is kGpuKernel, all of it is ATen, and the scan is a loop.
Tensors BatchedDeltaRule(const Tensors& inputs, Form form);

}  // namespace tessera::ops
