// Activation offloading: keeps the tensors that a function saves for backward in host memory, which
// trades time for device memory.
//
//   EnableSavedTensorHooks();  // Once, at the start.
//   const auto run = [&](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Offload(run, {x}, block->parameters())[0];
//
// The copies run on the device's compute stream, and the host never waits for them. A CPU tensor is
// copied too, which saves no memory.
#pragma once

#include <functional>

#include "autograd/differentiable.h"

namespace tessera {

// Returns function(inputs). `parameters` and their views are not offloaded.
Tensors Offload(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                const Tensors& parameters);

}  // namespace tessera
