#include "models/layers/attention.h"

#include <ATen/ATen.h>

#include <optional>
#include <utility>
#include <vector>

namespace tessera {

Attention::Attention(const AttentionSizes& sizes, Group group, LinearOptions options, bool qkv_bias)
    : sizes_(sizes),
      group_(std::move(group)),
      kernels_(options.kernels),
      own_heads_(group_.LocalRange(sizes.heads)) {
  const auto [dim, heads, kv_heads, head_dim] = sizes;
  TORCH_CHECK(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && heads % group_.size() == 0,
              "Attention needs its heads (", heads, ") to be a multiple of its KV heads (",
              kv_heads, ") and of the group's size (", group_.size(), ")");
  own_kv_heads_ = {own_heads_.begin * kv_heads / heads, CeilDiv(own_heads_.end * kv_heads, heads)};
  std::optional<Range> own_kv;
  if (kv_heads % group_.size() != 0) {
    own_kv = {own_kv_heads_.begin * head_dim, own_kv_heads_.end * head_dim};
  }

  LinearOptions qkv = options;
  qkv.bias |= qkv_bias;
  using Column = ColumnParallelLinear;
  q_proj_ = register_module("q_proj", std::make_shared<Column>(dim, heads * head_dim, group_, qkv));
  k_proj_ = register_module(
      "k_proj", std::make_shared<Column>(dim, kv_heads * head_dim, group_, qkv, own_kv));
  v_proj_ = register_module(
      "v_proj", std::make_shared<Column>(dim, kv_heads * head_dim, group_, qkv, own_kv));
  o_proj_ = register_module(
      "o_proj", std::make_shared<RowParallelLinear>(heads * head_dim, dim, group_, options));
}

at::Tensor Attention::forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                              const RotaryEmbedding::Tables& rotary, const at::Tensor& mask) const {
  const Projection queries = q_proj_->AsProjection();
  const bool by_head = queries.Gives(from).is_split();
  const Placement inside = by_head ? Placement::Split(-1) : Placement::Replicated();
  std::vector<at::Tensor> qkv =
      Project({queries, k_proj_->AsProjection(), v_proj_->AsProjection()}, x, from, inside);
  // [batch, sequence, heads / tp, head_dim]
  for (at::Tensor& heads : qkv) {
    heads = heads.unflatten(-1, {heads.size(-1) / sizes_.head_dim, sizes_.head_dim});
  }
  const auto rotate = [&](const at::Tensor& heads) {
    return ops::Rope(heads, rotary.cos, rotary.sin, kernels_);
  };
  const auto share = [&](const at::Tensor& heads) {
    return by_head ? ForOwnQueries(heads) : heads;
  };

  const at::Tensor query = rotate(qkv[0]);
  const at::Tensor key = share(rotate(qkv[1]));
  const at::Tensor value = share(qkv[2]);
  return o_proj_->forward(ops::CausalAttention(query, key, value, kernels_, mask).flatten(2),
                          stream, inside);
}

// Where this rank's KV heads do not each serve equally many of its queries, gives each query its
// own.
at::Tensor Attention::ForOwnQueries(const at::Tensor& shared) const {
  if (own_kv_heads_.size() == 1 || sizes_.kv_heads % group_.size() == 0) return shared;
  const int64_t queries_a_key = sizes_.heads / sizes_.kv_heads;
  return shared.repeat_interleave(queries_a_key, 2)
      .narrow(2, own_heads_.begin % queries_a_key, own_heads_.size());
}

}  // namespace tessera
