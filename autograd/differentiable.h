// Gives a computation a backward of its own, without the compile time of torch::autograd::Function.
//
//   const at::Tensor y = x.detach().exp();
//   return Differentiable("Exp", {x}, {y}, {y}, [](const Backward& in) -> Tensors {
//     return {in.grads[0] * in.saved[0]};
//   })[0];
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

using Tensors = std::vector<at::Tensor>;

inline Tensors Joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// An autograd node that only stores the gradient that it gets may derive from this too. A backward
// can then compute the gradient in that very place.
class GradientSink {
 public:
  struct Place {
    at::Tensor tensor;  // Contiguous, and perhaps of a wider dtype.
    bool adds;          // Whether it holds a sum to add to.
  };

  virtual ~GradientSink() = default;
  virtual Place Open() = 0;
};

struct Backward {
  // If there is a place for an input's gradient, the caller must fill it, and return no gradient.
  std::optional<GradientSink::Place> PlaceFor(size_t input) const {
    return sinks[input] ? std::optional(sinks[input]->Open()) : std::nullopt;
  }

  Tensors grads;  // One for each output. An unused output's is zeros.
  Tensors saved;
  std::vector<bool> wanted;  // For each input, whether anything needs its gradient.
  std::vector<GradientSink*> sinks;
};

// Returns aliases of `outputs`, whose gradients `backward` turns into one for each of `inputs`. An
// input may be undefined, and so may its gradient. Keep tensors in `saved`, not in the closure:
// autograd then frees them after use and sees if they were changed. There is no second derivative.
Tensors Differentiable(std::string name, const Tensors& inputs, const Tensors& outputs,
                       const Tensors& saved, std::function<Tensors(const Backward&)> backward);

}  // namespace tessera
