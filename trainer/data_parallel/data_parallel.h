// DDP, FSDP or HSDP for your own module and training loop.
//
//   World world = World::FromEnvironment().value();
//   const Layout layout = Layout::Create({.data = DataParallelKind::kFsdp}, world.size()).value();
//   DataParallel model(Net(), DataParallelGroups::Of(world, layout));
//   torch::optim::SGD optimizer(model.parameters(), 0.1);
//   for (const auto& [x, y] : this_ranks_batches) {
//     optimizer.zero_grad();
//     torch::nn::functional::cross_entropy(model.forward(x), y).backward();
//     model.ClipGradNorm(1.0);
//     optimizer.step();
//   }
//   absl::Status saved = model.Save("net.pt");  // torch::load reads it into a plain Net.
//
// Parameters are all-gathered and reduced in units, as in FSDP. Each child of a Sequential is a
// unit, and any other module is a single unit. Gradients are averaged over the ranks. All ranks
// start from the first rank's weights, and their buffers are kept equal to the first rank's.
//
// Load the module's weights before wrapping it, and either move it to its device or set
// `options.device`. Afterwards, call it only through the wrapper: when sharded, a parameter is a
// flat and perhaps empty piece of the whole. So an optimizer that is not elementwise, such as
// LBFGS, needs DDP. All methods except `parameters` are collectives.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/container/sequential.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "trainer/data_parallel/engine.h"
#include "trainer/data_parallel/options.h"

namespace tessera {

// The part of DataParallel that does not depend on the module's type.
class DataParallelBase {
 public:
  // The tensors to pass to an optimizer: this rank's shards of the parameters.
  std::vector<at::Tensor> parameters() const;

  // Scales the gradients so that their 2-norm over the whole model is at most `max_norm`. Returns
  // the norm before clipping, as a float64 scalar.
  at::Tensor ClipGradNorm(double max_norm) const;

  // This rank's part of the parameters, and the buffers, to save or load with trainer/checkpoint.
  Shards State() const { return engine_.State(); }

  // The first rank writes the whole module, as torch::save would. An older file is replaced only
  // when the new one is complete.
  absl::Status Save(const std::filesystem::path& file) const;

 protected:
  DataParallelBase(std::shared_ptr<torch::nn::Module> module, bool by_child,
                   DataParallelGroups groups, const DataParallelOptions& options);

  DataParallelEngine::Pass StartPass() const;
  at::Tensor ForwardByChild(torch::nn::SequentialImpl& sequence, at::Tensor x) const;
  void Cast(at::Tensor& input) const;

  // Calls `visit` on a tensor, or on the tensors inside vectors, tuples and optionals. Returns
  // false if `value` contains any other type, apart from numbers, since that could hide tensors.
  template <typename T, typename Visit>
  static bool ForEachTensor(T& value, const Visit& visit) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      visit(value);
      return true;
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      bool known = true;
      std::apply([&](auto&... items) { ((known &= ForEachTensor(items, visit)), ...); }, value);
      return known;
    } else if constexpr (requires {
                           value.has_value();
                           *value;
                         }) {
      return !value.has_value() || ForEachTensor(*value, visit);
    } else if constexpr (std::is_same_v<T, std::vector<at::Tensor>>) {
      for (at::Tensor& item : value) visit(item);
      return true;
    } else {
      return std::is_arithmetic_v<T>;
    }
  }

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::optional<at::ScalarType> param_dtype_;
  DataParallelEngine engine_;
};

// `Net` is a module holder, such as torch::nn::Sequential, or a std::shared_ptr to a module.
template <typename Net>
class DataParallel : public DataParallelBase {
 public:
  DataParallel(Net net, DataParallelGroups groups, const DataParallelOptions& options = {})
      : DataParallelBase(net->shared_from_this(), kByChild, std::move(groups), options),
        net_(std::move(net)) {}

  // For `train()` and `eval()`.
  auto* operator->() { return net_.get(); }

  // Floating-point inputs are cast to `param_dtype`. The module may return a tensor, or vectors,
  // tuples and optionals of them. The children of a Sequential must take and return one tensor.
  template <typename... Inputs>
  auto forward(Inputs... inputs) {
    Tensors given;
    const auto prepare = [&](at::Tensor& input) {
      Cast(input);
      given.push_back(input);
    };
    (ForEachTensor(inputs, prepare), ...);
    if constexpr (kByChild) {
      return ForwardByChild(*net_, inputs...);
    } else {
      std::optional<decltype(net_->forward(inputs...))> result;
      const auto body = [&](const Tensors&) {
        Tensors outputs;
        result = net_->forward(inputs...);
        const bool known =
            ForEachTensor(result, [&](at::Tensor& output) { outputs.push_back(output); });
        TORCH_CHECK(known,
                    "DataParallel cannot find the tensors in what the module returns. Return a "
                    "tensor, or a tuple or vector of them.");
        return outputs;
      };
      const Tensors outputs = StartPass().Run(0, body, given);
      auto next = outputs.begin();
      ForEachTensor(result, [&next](at::Tensor& output) { output = *next++; });
      return std::move(result).value();
    }
  }

 private:
  static constexpr bool kByChild =
      std::is_same_v<std::remove_cvref_t<decltype(*std::declval<Net>())>,
                     torch::nn::SequentialImpl>;

  Net net_;
};

}  // namespace tessera
