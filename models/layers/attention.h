// Causal grouped-query self-attention with RoPE, split by heads over a group.
//
// A context group splits the sequence besides, and trades it for heads while it attends.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "models/layers/linear.h"
#include "models/layers/regrouping.h"
#include "models/layers/rotary.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct AttentionSizes {
  int64_t dim = 0;
  int64_t heads = 0;     // A multiple of both groups' sizes together, and of `kv_heads`.
  int64_t kv_heads = 0;  // If the ranks cannot divide them, each holds the weights of all.
  int64_t head_dim = 0;
};

class Attention : public ShardedModule {
 public:
  // `options.bias` is for all four projections, and `qkv_bias` for all but that of the output.
  // With `output`, that group splits the output's projection, and `forward` needs a Regrouping to
  // it.
  Attention(const AttentionSizes& sizes, Group group, LinearOptions options = {},
            bool qkv_bias = false, Group context = {}, const std::optional<Group>& output = {});

  // `x` and the result are [batch, sequence, dim], held as `stream`, unless `x` is held as `from`.
  // A `mask` is from ops::AttentionMask or ops::Visibility::Of. If the queries' style leaves them
  // whole, each rank attends with all heads. The shardings cover this rank's part of the context,
  // and `rotary` and `mask` all of it.
  at::Tensor forward(const at::Tensor& x, const Sharding& stream,
                     const RotaryEmbedding::Tables& rotary,
                     const ops::Visibility& mask = {}) const {
    return forward(x, stream, stream, rotary, mask);
  }
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                     const RotaryEmbedding::Tables& rotary, const ops::Visibility& mask = {},
                     const Regrouping& output = {}) const;

  std::vector<ops::OpUse> Ops() const override;

 private:
  at::Tensor Attend(std::vector<at::Tensor> qkv, const RotaryEmbedding::Tables& rotary,
                    const ops::Visibility& mask) const;
  at::Tensor ForOwnQueries(const at::Tensor& shared) const;

  AttentionSizes sizes_;
  Group group_;
  Group context_;
  Group output_;
  Kernels kernels_;
  Range own_heads_;
  Range own_kv_heads_;
  std::shared_ptr<ColumnParallelLinear> q_proj_;
  std::shared_ptr<ColumnParallelLinear> k_proj_;
  std::shared_ptr<ColumnParallelLinear> v_proj_;
  std::shared_ptr<RowParallelLinear> o_proj_;
};

}  // namespace tessera
