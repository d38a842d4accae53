#include "autograd/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <atomic>
#include <memory>
#include <utility>

namespace tessera {
namespace {

std::atomic<bool> enabled = false;
thread_local const SavedTensorScope::Pack* current = nullptr;

class Hooks final : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*current)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorScope::Unpack unpack_;
};

class HookedEngine final : public torch::autograd::Engine {
 public:
  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current == nullptr ? nullptr : std::make_unique<Hooks>();
  }
};

}  // namespace

void EnableSavedTensorHooks() {
  torch::autograd::set_default_engine_stub([]() -> torch::autograd::Engine& {
    static auto* const engine = new HookedEngine;  // Its threads may outlast any destructor.
    return *engine;
  });
  enabled = true;
}

SavedTensorScope::SavedTensorScope(Pack pack) : pack_(std::move(pack)), outer_(current) {
  TORCH_CHECK(enabled, "Call EnableSavedTensorHooks at the start of the program");
  current = &pack_;
}

SavedTensorScope::~SavedTensorScope() { current = outer_; }

}  // namespace tessera
