#include "autograd/recompute.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/replay.h"
#include "autograd/saved_tensors.h"

namespace tessera {
namespace {

// A function's first run, in forward, and its second run, in backward.
class Runs {
 public:
  Runs(std::function<Tensors(const Tensors&)> function, RecomputeMode mode)
      : function_(std::move(function)) {
    if (mode.selective) kinds_.insert(Replay::Kind::kResult);
    if (mode.selective || mode.keeps_fp8_scales) kinds_.insert(Replay::Kind::kFp8Scale);
  }

  // Runs the function, and sets `kept` to all the tensors that the second run needs.
  Tensors First(const Tensors& inputs, Tensors& kept) {
    for (const at::Tensor& input : inputs) {
      needs_gradient_.push_back(input.defined() && input.requires_grad());
    }
    const Replay replay(kinds_);
    Tensors outputs = function_(inputs);
    kept = Joined(inputs, replay.Recorded());
    return outputs;
  }

  // Runs the function again. `leaves` receives the detached inputs of the new graph.
  Tensors Second(const Tensors& kept, Tensors& leaves) const {
    for (size_t i = 0; i < needs_gradient_.size(); ++i) {
      leaves.push_back(kept[i].defined() ? kept[i].detach().requires_grad_(needs_gradient_[i])
                                         : at::Tensor());
    }
    const at::AutoGradMode with_gradients(true);
    const Replay replay(kinds_, Tensors(kept.begin() + std::ssize(leaves), kept.end()));
    Tensors outputs = function_(leaves);
    TORCH_CHECK(replay.has_played_all(),
                "A recomputed function does less than it did the first time");
    return outputs;
  }

 private:
  std::function<Tensors(const Tensors&)> function_;
  std::set<Replay::Kind> kinds_;  // The kinds of results that the second run reuses.
  std::vector<bool> needs_gradient_;
};

// A guard that removes the tensors' hooks. Autograd runs hooks even on a gradient that it only
// returns, but they must see just the total that the outer graph delivers.
class HooksOff {
 public:
  explicit HooksOff(Tensors tensors) : tensors_(std::move(tensors)), hooks_(tensors_.size()) {
    Swap();
  }
  HooksOff(const HooksOff&) = delete;
  HooksOff& operator=(const HooksOff&) = delete;
  ~HooksOff() { Swap(); }

 private:
  void Swap() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      hooks_[i].swap(torch::autograd::impl::hooks(tensors_[i]));
    }
  }

  Tensors tensors_;
  std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks_;
};

// A parameter's gradient goes into its sink, if it has one. Otherwise it is returned rather than
// accumulated, so that the parameter gets it once, from the outer graph.
Tensors NestedBackward(const Runs& runs, const Tensors& parameters, const Backward& in) {
  Tensors leaves;
  Tensors roots;
  Tensors root_gradients;
  for (size_t i = 0; const at::Tensor& output : FloatingAmong(runs.Second(in.saved, leaves))) {
    const at::Tensor& gradient = in.grads.at(i++);
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    root_gradients.push_back(gradient);
  }
  leaves.insert(leaves.end(), parameters.begin(), parameters.end());
  Tensors gradients(leaves.size());
  if (roots.empty()) return gradients;
  Tensors wanted;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (in.wanted[i]) wanted.push_back(leaves[i]);
  }
  const HooksOff unseen(wanted);
  const ForwardedSinks forwarded(leaves, in.sinks);
  const Tensors found = torch::autograd::grad(roots, wanted, root_gradients, /*retain_graph=*/false,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    if (in.wanted[i]) gradients[i] = found[next++];
  }
  return gradients;
}

Tensors Reentrant(Runs runs, const Tensors& inputs, const Tensors& parameters) {
  Tensors kept;
  Tensors outputs;
  {
    const at::NoGradGuard no_grad;
    outputs = runs.First(inputs, kept);
  }
  Tensors distinct;
  for (const at::Tensor& parameter : parameters) {
    if (std::ranges::none_of(distinct,
                             [&](const at::Tensor& other) { return other.is_same(parameter); })) {
      distinct.push_back(parameter);
    }
  }
  const Tensors sources = Joined(inputs, distinct);
  const auto backward = [runs = std::move(runs), distinct](const Backward& in) {
    return NestedBackward(runs, distinct, in);
  };
  return WithFloatingReplaced(
      outputs, Differentiable("Recompute", sources, FloatingAmong(outputs), kept, backward));
}

// A saved tensor, owned by its autograd node. `value` is undefined until the second run.
struct Slot {
  std::vector<int64_t> shape;
  at::Tensor value;
};
using Slots = std::vector<std::weak_ptr<Slot>>;

void Refill(const Runs& runs, const Tensors& kept, const Slots& slots) {
  constexpr const char* kDiffers =
      "A recomputed function saves other tensors than it did the first time";
  size_t next = 0;
  const SavedTensorScope scope([&](const at::Tensor& x) {
    TORCH_CHECK(next < slots.size(), kDiffers);
    if (const std::shared_ptr<Slot> slot = slots[next++].lock()) {
      TORCH_CHECK(x.sizes() == at::IntArrayRef(slot->shape), kDiffers);
      slot->value = x.detach();
    }
    return [value = x.detach()] { return value; };
  });
  Tensors leaves;
  runs.Second(kept, leaves);
  TORCH_CHECK(next == slots.size(), kDiffers);
}

// Non-reentrant recomputation. The second run has its own autograd node, which runs before all of
// the function's nodes. If it were triggered by the first node that unpacks a tensor, ranks could
// run its collectives at different points.
Tensors NonReentrant(Runs runs, const Tensors& inputs) {
  Slots slots;
  Tensors kept;
  Tensors outputs;
  {
    const SavedTensorScope scope([&slots](const at::Tensor& x) {
      const auto slot = std::make_shared<Slot>(x.sizes().vec());
      slots.push_back(slot);
      return [slot] {
        TORCH_CHECK(slot->value.defined(),
                    "A gradient did not come through the outputs of a recomputed function");
        return slot->value;
      };
    });
    outputs = runs.First(inputs, kept);
  }
  const Tensors floating = FloatingAmong(outputs);
  const auto backward = [runs = std::move(runs), slots = std::move(slots)](const Backward& in) {
    Refill(runs, in.saved, slots);
    return in.grads;
  };
  return WithFloatingReplaced(outputs,
                              Differentiable("Recompute", floating, floating, kept, backward));
}

}  // namespace

Tensors Recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const Tensors& parameters, RecomputeMode mode) {
  if (!at::GradMode::is_enabled()) {
    const Replay nothing({});  // Hides this call's results from an outer Recompute's Replay.
    return function(inputs);
  }
  Runs runs(std::move(function), mode);
  return mode.reentrant ? Reentrant(std::move(runs), inputs, parameters)
                        : NonReentrant(std::move(runs), inputs);
}

}  // namespace tessera
