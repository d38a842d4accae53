// Trades time for memory: backward runs a function again, in place of keeping what it saved.
//
//   const auto run = [block](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Recompute(run, {x}, block->parameters())[0];
#pragma once

#include <functional>

#include "autograd/differentiable.h"

namespace tessera {

// Only `inputs` are kept. `function` lives until backward, and must then give the same values, as
// it does if its randomness comes from autograd/random.h. Gradients go to `inputs` and to
// `parameters`, the leaves that it uses besides, and to nothing else.
Tensors Recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const Tensors& parameters);

}  // namespace tessera
