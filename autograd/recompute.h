// Activation checkpointing: backward runs a function again instead of keeping the tensors that it
// saved, which trades time for memory.
//
//   const auto run = [block](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Recompute(run, {x}, block->parameters())[0];
#pragma once

#include <functional>

#include "autograd/differentiable.h"

namespace tessera {

struct RecomputeMode {
  // If true, backward rebuilds the function's graph and runs a nested backward through it. If
  // false, forward's graph is kept without its saved tensors, which the second run supplies; this
  // needs EnableSavedTensorHooks.
  bool reentrant = true;
  // Also keeps the results of Tessera's linear layers and collectives, and recomputes only the
  // rest.
  bool selective = false;
  // Keeps the scales of fp8 matmuls, each of which costs a collective. `selective` implies this.
  bool keeps_fp8_scales = false;
};

// Returns function(inputs). Of the activations, only `inputs` and what `mode` names are kept.
// `function` is kept until backward, and must then compute the same values, which it does if its
// randomness comes from autograd/random.h. `parameters` are the other leaves that it uses: in
// reentrant mode, a leaf that is not listed gets no gradient.
Tensors Recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const Tensors& parameters, RecomputeMode mode = {});

}  // namespace tessera
