#include "autograd/differentiable.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <set>
#include <utility>

namespace tessera {
namespace {

// This thread's forwarded sinks, keyed by the leaf's AccumulateGrad node.
std::map<const void*, GradientSink*>& Forwarded() {
  thread_local std::map<const void*, GradientSink*> sinks;
  return sinks;
}

GradientSink* SinkOf(torch::autograd::Node* next, bool stores) {
  if (stores) return dynamic_cast<GradientSink*>(next);
  const auto forwarded = Forwarded().find(next);
  return forwarded == Forwarded().end() ? nullptr : forwarded->second;
}

class ClosureNode final : public torch::autograd::Node {
 public:
  ClosureNode(std::string name, const Tensors& saved,
              std::function<Tensors(const Backward&)> backward)
      : name_(std::move(name)), backward_(std::move(backward)) {
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return name_ + "Backward"; }

  void release_variables() override {
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    TORCH_CHECK(!at::GradMode::is_enabled(), name_, " has no second derivative");
    Backward in{.grads = std::move(grads)};
    for (size_t i = 0; i < in.grads.size(); ++i) {
      if (!in.grads[i].defined()) in.grads[i] = input_metadata(i).zeros_like();
    }
    for (const torch::autograd::SavedVariable& variable : saved_) {
      in.saved.push_back(variable.unpack());
    }
    // Under torch::autograd::grad, gradients are to be returned and not stored.
    const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
    const bool stores = chosen != nullptr && chosen->empty();
    for (size_t i = 0; i < num_outputs(); ++i) {
      in.wanted.push_back(task_should_compute_output(i));
      in.sinks.push_back(SinkOf(next_edge(i).function.get(), stores));
    }
    return backward_(in);
  }

  std::string name_;
  std::vector<torch::autograd::SavedVariable> saved_;
  std::function<Tensors(const Backward&)> backward_;
};

}  // namespace

Tensors Backward::NowOrLater(size_t first, size_t count,
                             std::function<Tensors(const Backward&)> compute) const {
  Backward later{.wanted = wanted, .sinks = std::vector<GradientSink*>(sinks.size())};
  std::set<std::vector<std::function<void()>>*> queues;
  for (size_t i = first; i < first + count; ++i) {
    if (!wanted[i]) continue;
    const auto [queue, lasting] = sinks[i] ? sinks[i]->deferral() : GradientSink::Deferral();
    queues.insert(queue);
    later.sinks[i] = lasting;
  }
  if (queues.size() != 1 || queues.contains(nullptr)) return compute(*this);
  (*queues.begin())->emplace_back(std::bind_front(std::move(compute), std::move(later)));
  return Tensors(count);
}

ForwardedSinks::ForwardedSinks(const Tensors& leaves, const std::vector<GradientSink*>& sinks)
    : outer_(std::exchange(Forwarded(), {})) {
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (sinks[i] == nullptr || !leaves[i].defined()) continue;
    if (const auto node = torch::autograd::impl::try_get_grad_accumulator(leaves[i])) {
      Forwarded()[node.get()] = sinks[i];
    }
  }
}

ForwardedSinks::~ForwardedSinks() { Forwarded() = std::move(outer_); }

Tensors Differentiable(std::string name, const Tensors& inputs, const Tensors& outputs,
                       const Tensors& saved, std::function<Tensors(const Backward&)> backward) {
  Tensors results;
  for (const at::Tensor& output : outputs) {
    // An alias with its own autograd history that shares the output's version counter.
    results.push_back(output.variable_data());
    torch::autograd::impl::set_version_counter(results.back(),
                                               torch::autograd::impl::version_counter(output));
    results.back().unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  }
  if (!torch::autograd::compute_requires_grad(inputs)) return results;

  const std::shared_ptr<ClosureNode> node(
      new ClosureNode(std::move(name), saved, std::move(backward)), torch::autograd::deleteNode);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(results, node);
  return results;
}

}  // namespace tessera
