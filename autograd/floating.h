// Those of a function's tensors that can have a gradient, taken out and put back.
#pragma once

#include <functional>
#include <vector>

#include "autograd/differentiable.h"

namespace tessera {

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
