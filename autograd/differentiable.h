// Gives a computation a backward of its own, without the compile time of torch::autograd::Function.
//
//   const at::Tensor y = x.detach().exp();
//   return Differentiable("Exp", {x}, {y}, {y}, [](const Backward& in) -> Tensors {
//     return {in.grads[0] * in.saved[0]};
//   })[0];
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <functional>
#include <map>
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

// While one lives, the calling thread's backwards run on that thread, with its thread-local state,
// rather than on one that the process shares for each device.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread() { State().set_multithreading_enabled(false); }
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
  ~BackwardOnThisThread() { State().set_multithreading_enabled(was_on_); }

 private:
  static c10::AutogradState& State() { return c10::AutogradState::get_tls_state(); }

  bool was_on_ = State().get_multithreading_enabled();
};

// For a backward that runs torch::autograd::grad itself, which stores no gradient. While this
// lives, the calling thread's inner backwards may put a leaf's gradient into the outer one's sink
// for it.
class ForwardedSinks {
 public:
  // A sink may be null.
  ForwardedSinks(const Tensors& leaves, const std::vector<GradientSink*>& sinks);
  ForwardedSinks(const ForwardedSinks&) = delete;
  ForwardedSinks& operator=(const ForwardedSinks&) = delete;
  ~ForwardedSinks();

 private:
  std::map<const void*, GradientSink*> outer_;
};

// Returns aliases of `outputs`, whose gradients `backward` turns into one for each of `inputs`. An
// input may be undefined, and so may its gradient. Keep tensors in `saved`, not in the closure:
// autograd then frees them after use and sees if they were changed. There is no second derivative.
Tensors Differentiable(std::string name, const Tensors& inputs, const Tensors& outputs,
                       const Tensors& saved, std::function<Tensors(const Backward&)> backward);

// Those of a function's tensors that can have a gradient, taken out and put back.
inline bool IsFloating(const at::Tensor& x) {
  return x.defined() && (x.is_floating_point() || x.is_complex());
}

inline Tensors FloatingAmong(Tensors outputs) {
  std::erase_if(outputs, std::not_fn(IsFloating));
  return outputs;
}

inline Tensors WithFloatingReplaced(Tensors outputs, const Tensors& floating) {
  for (auto next = floating.begin(); at::Tensor& output : outputs) {
    if (IsFloating(output)) output = *next++;
  }
  return outputs;
}

}  // namespace tessera
