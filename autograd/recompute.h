// Trades time for memory: backward runs a function again, in place of keeping what it saved.
//
//   const auto run = [block](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Recompute(run, {x}, block->parameters())[0];
#pragma once

#include <functional>

#include "autograd/differentiable.h"

namespace tessera {

struct RecomputeMode {
  // Backward builds a graph of the function anew, and runs a backward of its own through that.
  // Otherwise forward's graph is kept without its tensors, which the second run supplies; that
  // needs EnableSavedTensorHooks.
  bool reentrant = true;
  // Keeps the results of our linear layers and collectives too, and repeats only the rest.
  bool selective = false;
  // Keeps the scales of fp8 products, each of which takes a collective. `selective` implies it.
  bool keeps_fp8_scales = false;
};

// Of the activations, only `inputs` are kept. `function` lives until backward, and must then give
// the same values, as it does if its randomness comes from autograd/random.h. `parameters` are the
// leaves that it uses besides: if it is reentrant, no others get a gradient.
Tensors Recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const Tensors& parameters, RecomputeMode mode = {});

}  // namespace tessera
