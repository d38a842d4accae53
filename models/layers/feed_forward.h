// The feed-forward network, with its hidden features sharded over a group. By default it is SwiGLU:
// down(silu(gate(x)) * up(x)). Without a gate it is down(activation(up(x))).
#pragma once

#include <cstdint>
#include <memory>

#include "models/layers/linear.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

class FeedForward : public ShardedModule {
 public:
  FeedForward(int64_t dim, int64_t hidden_dim, const Group& group, LinearOptions options = {},
              Activation activation = Activation::kSilu, bool gated = true);

  // `x` and the result are [..., dim], sharded as `stream`. In the second overload `x` is sharded
  // as `from`.
  at::Tensor forward(const at::Tensor& x, const Sharding& stream) const {
    return forward(x, stream, stream);
  }
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& stream) const;

  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kGate}}; }

 private:
  Activation activation_;
  Kernels kernels_;
  std::shared_ptr<ColumnParallelLinear> gate_proj_;  // Null without a gate.
  std::shared_ptr<ColumnParallelLinear> up_proj_;
  std::shared_ptr<RowParallelLinear> down_proj_;
};

}  // namespace tessera
