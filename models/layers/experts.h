// Gated feed-forward experts, each of which lives on some of the ranks. Expert i has the weights
// "i.w1.weight" (gate), "i.w3.weight" (up) and "i.w2.weight" (down), as in Mixtral's checkpoints.
// Every rank registers all experts' weights, and the weights of other ranks' experts are empty.
// Biases are stacked over the experts, as "w1_bias", "w3_bias" and "w2_bias".
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "autograd/dispatch.h"
#include "models/layers/linear.h"
#include "models/sharded_module.h"

namespace tessera {

class Experts : public ShardedModule {
 public:
  Experts(int64_t count, int64_t dim, int64_t hidden_dim, ExpertGroups groups,
          LinearOptions options = {}, Activation activation = Activation::kSilu);

  // Maps this rank's tokens `x` [tokens, dim] to the sum of the outputs of their experts, `choices`
  // [tokens, k], weighted by `gates` [tokens, k]. It is a collective of `groups.both`, and a
  // weight's gradient covers the tokens of that whole group. For `meanwhile` see Dispatch::Send.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& gates,
                     const std::function<void()>& meanwhile = nullptr) const;

  std::vector<ops::OpUse> Ops() const override;

 private:
  class Weight;
  using Weights = std::vector<std::shared_ptr<Weight>>;

  bool HasFp8() const;
  bool AreTrainedAlike() const;
  std::vector<at::Tensor> BiasesOfRows(const Dispatch& dispatch, int64_t rows) const;
  at::Tensor WithAdapters(const at::Tensor& y, const at::Tensor& x, const Weights& weights,
                          const Dispatch& dispatch) const;
  static at::Tensor Multiply(const at::Tensor& x, const Weights& weights,
                             const std::vector<int64_t>& rows, int64_t out);

  int64_t dim_;
  int64_t hidden_dim_;
  Activation activation_;
  ExpertGroups groups_;
  Kernels kernels_;
  Weights gates_;
  Weights ups_;
  Weights downs_;
  std::vector<at::Tensor> biases_;  // Of the gate, up and down matmuls, or empty.
};

}  // namespace tessera
