// Trades time for device memory: what a function saves for backward waits in the host's.
//
//   EnableSavedTensorHooks();  // Once, at the start.
//   const auto run = [&](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Offload(run, {x}, block->parameters())[0];
//
// The copies are made on the device's own stream, and the host waits for none. A CPU tensor is
// copied too, which saves nothing.
#pragma once

#include <functional>

#include "autograd/differentiable.h"

namespace tessera {

// `parameters` and their views stay where they are.
Tensors Offload(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                const Tensors& parameters);

}  // namespace tessera
