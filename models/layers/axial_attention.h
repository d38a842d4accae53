// Gated attention within each row, or within each column, of a grid. See grid.h.
//
//   const AxialAttentionSizes sizes{.dim = 64, .heads = 4, .head_dim = 16};
//   auto attention = std::make_shared<AxialAttention>(AxialAttention::kRows, sizes);
//   InitializeParameters(*attention, /*seed=*/1);
//   y = attention->forward(x);                       // [batch, H, W, 64]
//   y = attention->forward(x, axial.ByRows(shape));  // [batch, H / ranks, W, 64]
//
// Except with Kernels::kAten, the logits of the whole grid are never materialized, in forward or in
// backward.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "models/layers/grid.h"
#include "models/layers/linear.h"
#include "models/sharded_module.h"

namespace tessera {

struct AxialAttentionSizes {
  int64_t dim = 0;
  int64_t heads = 0;  // Sharded over the tensor group, whose size must divide it.
  int64_t head_dim = 0;
};

// A bias that is added to the logits of every row, or of every column.
struct PairBias {
  at::Tensor values;  // This rank's shard of [batch, query, key, heads].
  Sharding held;      // The sharding of `values`, over the same groups as the grid's.
};

class AxialAttention : public ShardedModule {
 public:
  enum class Within : uint8_t { kRows, kColumns };
  using enum Within;

  AxialAttention(Within within, AxialAttentionSizes sizes, Group tensor = {},
                 Kernels kernels = Kernels::kFast);

  // `x` and the result are sharded as `held`, or else replicated. A masked position is ignored as a
  // key, but is still a query. If the dim to attend along is sharded, all-to-alls reshard the grid
  // to the other dim and back.
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& held, const at::Tensor& mask = {},
                     const std::optional<PairBias>& bias = {}) const;

  std::vector<ops::OpUse> Ops() const override {
    return {{ops::Op::kGate}, {ops::Op::kLineAttention, sizes_.head_dim}};
  }

 private:
  at::Tensor OwnBias(const PairBias& bias, const Sharding& held, Placement heads) const;
  // Transposes the grid if needed, so that dim 1 indexes the lines to attend within.
  at::Tensor ByLine(const at::Tensor& grid) const;

  Within within_;
  AxialAttentionSizes sizes_;
  Group tensor_;
  Kernels kernels_;
  std::shared_ptr<ColumnParallelLinear> query_;
  std::shared_ptr<ColumnParallelLinear> key_;
  std::shared_ptr<ColumnParallelLinear> value_;
  std::shared_ptr<ColumnParallelLinear> gate_;
  std::shared_ptr<RowParallelLinear> output_;
};

}  // namespace tessera
