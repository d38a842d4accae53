// Gives a computation a custom backward, like torch::autograd::Function but much faster to compile.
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

// A mixin for an autograd node that only accumulates its incoming gradient into a buffer. A
// backward can then write the gradient straight into that buffer, without a temporary.
class GradientSink {
 public:
  struct Place {
    at::Tensor tensor;  // Contiguous, and perhaps of a wider dtype.
    bool adds;          // True to add to `tensor`, false to overwrite it.
  };

  virtual ~GradientSink() = default;
  virtual Place Open() = 0;

  // A zero-bubble pipeline leaves the weights' gradients for later. A sink then must not be opened,
  // and has a queue for the work. `lasting` is the same sink, in a form that outlives the graph.
  struct Deferral {
    std::vector<std::function<void()>>* queue = nullptr;
    GradientSink* lasting = nullptr;
  };
  virtual Deferral deferral() { return {}; }
};

// The arguments of a custom backward.
struct Backward {
  // Returns the buffer in which an input's gradient accumulates, if the input has a GradientSink.
  // The caller must then fill the buffer, and return an undefined gradient for that input.
  std::optional<GradientSink::Place> PlaceFor(size_t input) const {
    GradientSink* const sink = sinks[input];
    return sink && !sink->deferral().queue ? std::optional(sink->Open()) : std::nullopt;
  }

  // Returns `compute(*this)`, the gradients of `count` inputs from `first` on. If their sinks
  // defer, it only queues that call, in which `compute` gets no grads and nothing saved, and must
  // write to PlaceFor. So `compute` must own the tensors that it reads.
  Tensors NowOrLater(size_t first, size_t count,
                     std::function<Tensors(const Backward&)> compute) const;

  Tensors grads;  // One for each output. An unused output's is zeros.
  Tensors saved;
  std::vector<bool> wanted;  // For each input, whether anything needs its gradient.
  std::vector<GradientSink*> sinks;
};

// A guard that runs the calling thread's backward passes on that thread, with its thread-local
// state, rather than on autograd's process-wide thread for each device.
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

// A guard for a backward that calls torch::autograd::grad, which returns gradients rather than
// accumulating them. In its scope, the calling thread's inner backwards may write a leaf's gradient
// straight into the sink that the outer backward has for that leaf.
class ForwardedSinks {
 public:
  // sinks[i] belongs to leaves[i], and may be null.
  ForwardedSinks(const Tensors& leaves, const std::vector<GradientSink*>& sinks);
  ForwardedSinks(const ForwardedSinks&) = delete;
  ForwardedSinks& operator=(const ForwardedSinks&) = delete;
  ~ForwardedSinks();

 private:
  std::map<const void*, GradientSink*> outer_;
};

// Returns aliases of `outputs` that are attached to the graph. `backward` maps their gradients to
// one gradient for each of `inputs`. An input may be undefined, and so may its gradient. Keep
// tensors in `saved`, not in the closure: autograd then frees them after use and detects in-place
// changes. There is no second derivative.
Tensors Differentiable(std::string name, const Tensors& inputs, const Tensors& outputs,
                       const Tensors& saved, std::function<Tensors(const Backward&)> backward);

// Helpers to extract the outputs of a function that can have a gradient, and to put them back.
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
