// Causal grouped-query self-attention with RoPE, sharded by heads over a tensor group.
//
// A context group also shards the sequence. All-to-alls around the attention itself trade that
// sharding for a further sharding of the heads, as in DeepSpeed-Ulysses.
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
  int64_t heads = 0;     // A multiple of tp * cp, and of `kv_heads`.
  int64_t kv_heads = 0;  // If tp does not divide this, the K and V weights are replicated.
  int64_t head_dim = 0;
};

class Attention : public ShardedModule {
 public:
  // `options.bias` applies to all four projections, and `qkv_bias` only to Q, K and V. If `output`
  // is given, that group shards the output projection, and `forward` needs a Regrouping to it.
  Attention(const AttentionSizes& sizes, Group group, LinearOptions options = {},
            bool qkv_bias = false, Group context = {}, const std::optional<Group>& output = {});

  // `x` and the result are [batch, sequence, dim], sharded as `stream`. In the second overload `x`
  // is sharded as `from`. `mask` comes from ops::AttentionMask or ops::Visibility::Of. If the query
  // projection's style leaves its output unsharded, each rank attends with all heads. The shardings
  // describe this rank's context-parallel part of the sequence, while `rotary` and `mask` cover the
  // whole sequence.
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
