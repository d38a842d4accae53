#include "autograd/recompute.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

namespace tessera {
namespace {

// Those of `outputs` that have a gradient, by their places.
std::vector<size_t> FloatingAmong(const Tensors& outputs) {
  std::vector<size_t> places;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined() && (outputs[i].is_floating_point() || outputs[i].is_complex())) {
      places.push_back(i);
    }
  }
  return places;
}

// Autograd runs a tensor's hooks also on a gradient that it only returns. They are to see just the
// sum that the outer graph delivers.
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

// The gradients are returned rather than accumulated, so each parameter gets its own once, from the
// outer graph.
Tensors RunBackward(const std::function<Tensors(const Tensors&)>& function,
                    const Tensors& parameters, const Backward& in) {
  Tensors leaves;
  for (size_t i = 0; i < in.saved.size(); ++i) {
    leaves.push_back(in.saved[i].defined() ? in.saved[i].detach().requires_grad_(in.wanted[i])
                                           : at::Tensor());
  }
  Tensors roots;
  Tensors root_gradients;
  {
    const at::AutoGradMode with_gradients(true);
    const Tensors outputs = function(leaves);
    for (size_t i = 0; const size_t place : FloatingAmong(outputs)) {
      const at::Tensor& gradient = in.grads.at(i++);
      if (!outputs[place].requires_grad()) continue;
      roots.push_back(outputs[place]);
      root_gradients.push_back(gradient);
    }
  }
  leaves.insert(leaves.end(), parameters.begin(), parameters.end());
  Tensors gradients(leaves.size());
  if (roots.empty()) return gradients;
  Tensors wanted;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (in.wanted[i]) wanted.push_back(leaves[i]);
  }
  const HooksOff unseen(wanted);
  const Tensors found = torch::autograd::grad(roots, wanted, root_gradients, /*retain_graph=*/false,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    if (in.wanted[i]) gradients[i] = found[next++];
  }
  return gradients;
}

}  // namespace

Tensors Recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const Tensors& parameters) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  Tensors outputs;
  {
    const at::NoGradGuard no_grad;
    outputs = function(inputs);
  }
  Tensors sources = inputs;
  Tensors distinct;
  for (const at::Tensor& parameter : parameters) {
    if (std::ranges::none_of(distinct,
                             [&](const at::Tensor& other) { return other.is_same(parameter); })) {
      distinct.push_back(parameter);
    }
  }
  sources.insert(sources.end(), distinct.begin(), distinct.end());
  const std::vector<size_t> places = FloatingAmong(outputs);
  Tensors floating;
  for (const size_t place : places) floating.push_back(outputs[place]);
  const Tensors& saved = inputs;
  const Tensors linked =
      Differentiable("Recompute", sources, floating, saved,
                     [function = std::move(function), distinct](const Backward& in) {
                       return RunBackward(function, distinct, in);
                     });
  for (size_t i = 0; i < places.size(); ++i) outputs[places[i]] = linked[i];
  return outputs;
}

}  // namespace tessera
