// SwiGLU experts, each of which lives on some of the ranks. Expert i has the weights "i.w1.weight"
// for the gate, "i.w3.weight" for the way up and "i.w2.weight" for the way down, as in Mixtral's
// files. Every rank lists them all, and those of other ranks are empty.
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
  // They have no biases.
  Experts(int64_t count, int64_t dim, int64_t hidden_dim, ExpertGroups groups,
          LinearOptions options = {});

  // This rank's own tokens, [tokens, dim], to the sum of what the experts of `choices` [tokens, k]
  // make of each, times its `gates` [tokens, k]. A weight's gradient covers the tokens of all of
  // `groups.both`.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& gates) const;

  std::vector<ops::OpUse> Ops() const override;

 private:
  class Weight;
  using Weights = std::vector<std::shared_ptr<Weight>>;

  bool HasFp8() const;
  static at::Tensor Multiply(const at::Tensor& x, const Weights& weights,
                             const std::vector<int64_t>& rows, int64_t out);

  int64_t hidden_dim_;
  ExpertGroups groups_;
  Kernels kernels_;
  Weights gates_;
  Weights ups_;
  Weights downs_;
};

}  // namespace tessera
