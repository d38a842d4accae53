// Activation offloading: keeps the tensors that a function saves for backward in host memory, which
// trades time for device memory.
//
//   EnableSavedTensorHooks();  // Once, at the start.
//   const auto run = [&](const Tensors& x) { return Tensors{block->forward(x[0])}; };
//   y = Offload(run, {x}, block->parameters())[0];
//
// The copies run on streams of their own, and the host never waits for them. A CPU tensor is copied
// too, which saves no memory.
#pragma once

#include <functional>
#include <memory>

#include "autograd/differentiable.h"

namespace tessera {

// Offloads functions that run one after another, such as a model's blocks. One's tensors leave
// during the next one's forward, and come back during its backward.
class OffloadChain {
 public:
  OffloadChain() = default;
  OffloadChain(const OffloadChain&) = delete;
  OffloadChain& operator=(const OffloadChain&) = delete;
  ~OffloadChain() { FreeAll(); }

  // Frees the device's memory of the last call too, which the next Run would otherwise do.
  void FreeAll() const;

  // Returns function(inputs). `parameters` and their views are not offloaded.
  Tensors Run(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
              const Tensors& parameters);

 private:
  struct Call;

  std::shared_ptr<Call> last_;
};

// A chain of one function.
inline Tensors Offload(const std::function<Tensors(const Tensors&)>& function,
                       const Tensors& inputs, const Tensors& parameters) {
  return OffloadChain().Run(function, inputs, parameters);
}

}  // namespace tessera
