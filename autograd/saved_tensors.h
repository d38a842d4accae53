// Saved-tensor hooks for C++: a scope decides how the tensors that autograd saves are stored.
//
//   EnableSavedTensorHooks();  // Once, before the first backward.
//   const SavedTensorScope scope([](const at::Tensor& x) {
//     return [kept = x.to(at::kHalf)] { return kept.to(at::kFloat); };
//   });
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace tessera {

// libtorch offers saved-tensor hooks only to Python. This function permanently replaces the
// process's autograd engine with one that differs only in having them. Call it before the process's
// first backward: only the first engine gets the threads that serve GPUs.
void EnableSavedTensorHooks();

// In this scope, `pack` is called, outside the graph, with each tensor that this thread saves for
// backward. The Unpack function that it returns lives as long as the saved tensor would have, and
// may be called more than once. Of nested scopes only the innermost is active. Autograd does not
// notice if a packed tensor is modified in place.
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
