// AlphaFold2's global attention within each column of a grid, which its extra MSA uses. See grid.h.
//
// A column has one query, from the mean of its rows, and all heads share one key and one value for
// each row. So the cost is linear in the number of rows. The columns may be sharded.
#pragma once

#include <memory>

#include "models/layers/axial_attention.h"
#include "models/layers/linear.h"
#include "models/sharded_module.h"

namespace tessera {

class GlobalAttention : public ShardedModule {
 public:
  explicit GlobalAttention(AxialAttentionSizes sizes, Kernels kernels = Kernels::kFast);

  // `x` and the result are sharded as `held`.
  at::Tensor forward(const at::Tensor& x, const Sharding& held, const at::Tensor& mask = {}) const;

 private:
  AxialAttentionSizes sizes_;
  Kernels kernels_;
  std::shared_ptr<Linear> query_;
  std::shared_ptr<Linear> key_;
  std::shared_ptr<Linear> value_;
  std::shared_ptr<Linear> gate_;
  std::shared_ptr<Linear> output_;
};

}  // namespace tessera
