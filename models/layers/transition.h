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
  // The tensor group splits the hidden features, and need not divide them.
  Transition(int64_t dim, int64_t hidden_dim, const Group& tensor = {},
             Kernels kernels = Kernels::kFast);

  // What to add to `x`, held in the same way. It is 0 where the mask is.
  at::Tensor forward(const at::Tensor& x, const Sharding& held, const at::Tensor& mask = {}) const;

  // The same in two parts, for a caller that sums its residual inside the norm. `x` is held as the
  // norm gives it.
  const LayerNorm& norm() const { return *norm_; }
  at::Tensor AfterNorm(const at::Tensor& x, const Sharding& held, const at::Tensor& mask) const;

 private:
  std::shared_ptr<LayerNorm> norm_;
  std::shared_ptr<ColumnParallelLinear> up_;
  std::shared_ptr<RowParallelLinear> down_;
};

}  // namespace tessera
