// Lets a scope decide how the tensors that autograd saves for backward are kept.
//
//   EnableSavedTensorHooks();  // Once, before the first backward.
//   const SavedTensorScope scope([](const at::Tensor& x) {
//     return [kept = x.to(at::kHalf)] { return kept.to(at::kFloat); };
//   });
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace tessera {

// libtorch has such hooks only for Python. This replaces the process's autograd engine, for good,
// with one that differs in nothing else. Call it before the process's first backward: only the
// first engine gets the threads that serve GPUs.
void EnableSavedTensorHooks();

// While it lives, `pack` gets each tensor that this thread saves, outside the graph. What it
// returns lives as long as the tensor would have, and may be called more than once. Of nested
// scopes only the innermost acts. Autograd does not notice if a packed tensor is changed in place.
class SavedTensorScope {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorScope(Pack pack);
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;
  ~SavedTensorScope();

 private:
  Pack pack_;
  const Pack* outer_;
};

}  // namespace tessera
