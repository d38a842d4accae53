// A norm and a two-layer ReLU network on each position of a grid. See grid.h.
#pragma once

#include <cstdint>
#include <memory>

#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/sharded_module.h"

namespace tessera {

class Transition : public ShardedModule {
 public:
  // The tensor group shards the hidden features, and need not divide them evenly.
  Transition(int64_t dim, int64_t hidden_dim, const Group& tensor = {},
             Kernels kernels = Kernels::kFast);

  // Returns the residual update for `x`. Both are sharded as `held`. It is 0 where the mask is 0.
  at::Tensor forward(const at::Tensor& x, const Sharding& held, const at::Tensor& mask = {}) const;

  // The two halves of forward, for a caller that fuses its residual add into the norm. AfterNorm's
  // `x` is sharded as norm().Gives(held).
  const LayerNorm& norm() const { return *norm_; }
  at::Tensor AfterNorm(const at::Tensor& x, const Sharding& held, const at::Tensor& mask) const;

 private:
  std::shared_ptr<LayerNorm> norm_;
  std::shared_ptr<ColumnParallelLinear> up_;
  std::shared_ptr<RowParallelLinear> down_;
};

}  // namespace tessera
