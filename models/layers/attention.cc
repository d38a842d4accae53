#include "models/layers/attention.h"

#include <ATen/ATen.h>

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/collectives.h"

namespace tessera {

Attention::Attention(const AttentionSizes& sizes, Group group, LinearOptions options, bool qkv_bias,
                     Group context, const std::optional<Group>& output)
    : sizes_(sizes),
      group_(std::move(group)),
      context_(std::move(context)),
      output_(output.value_or(group_)),
      kernels_(options.kernels),
      own_heads_(group_.LocalRange(sizes.heads)) {
  const auto [dim, heads, kv_heads, head_dim] = sizes;
  const int ranks = group_.size() * context_.size();
  TORCH_CHECK(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && heads % ranks == 0,
              "Attention needs its heads (", heads, ") to be a multiple of its KV heads (",
              kv_heads, ") and of its ranks (", ranks, ")");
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
      "o_proj", std::make_shared<RowParallelLinear>(heads * head_dim, dim, output_, options));
}

at::Tensor Attention::forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                              const RotaryEmbedding::Tables& rotary, const ops::Visibility& mask,
                              const Regrouping& output) const {
  const Projection queries = q_proj_->AsProjection();
  const bool by_head = queries.Gives(from).is_split();
  const Placement inside = by_head ? Placement::Split(-1) : Placement::Replicated();
  std::vector<at::Tensor> qkv =
      Project({queries, k_proj_->AsProjection(), v_proj_->AsProjection()}, x, from, inside);
  // [batch, sequence, heads / tp, head_dim]
  for (at::Tensor& heads : qkv) {
    heads = heads.unflatten(-1, {heads.size(-1) / sizes_.head_dim, sizes_.head_dim});
  }
  if (by_head) qkv = {qkv[0], ForOwnQueries(qkv[1]), ForOwnQueries(qkv[2])};

  const Sharding mixed = stream.Resized(-1, sizes_.heads * sizes_.head_dim).With(group_, inside);
  const at::Tensor entered = output.Enter(Attend(std::move(qkv), rotary, mask).flatten(2), mixed);
  return output.Leave(
      o_proj_->forward(entered, output.Inside(stream), output.Inside(mixed).Along(output_)));
}

at::Tensor Attention::Attend(std::vector<at::Tensor> qkv, const RotaryEmbedding::Tables& rotary,
                             const ops::Visibility& mask) const {
  const int64_t query_heads = qkv[0].size(2);
  for (at::Tensor& heads : qkv) {
    const int64_t copies = context_.size() / std::gcd(heads.size(2), int64_t{context_.size()});
    if (copies > 1) heads = heads.repeat_interleave(copies, 2);
    // [batch, all of the sequence, heads / tp / cp, head_dim]
    if (context_.size() > 1) heads = AllToAll(heads, 1, rotary.cos.size(-2), 2, context_);
  }
  qkv = ops::RopeQkv(qkv, rotary.cos, rotary.sin, kernels_);
  return AllToAll(ops::CausalAttention(qkv[0], qkv[1], qkv[2], kernels_, mask).output, 2,
                  query_heads, 1, context_);
}

std::vector<ops::OpUse> Attention::Ops() const {
  return {{ops::Op::kRope},
          {ops::Op::kAttention, sizes_.head_dim, own_heads_.size() / context_.size()}};
}

// If this rank's KV heads do not each serve the same number of its query heads, repeats them so
// that each query head has its own.
at::Tensor Attention::ForOwnQueries(const at::Tensor& shared) const {
  if (own_kv_heads_.size() == 1 || sizes_.kv_heads % group_.size() == 0) return shared;
  const int64_t queries_a_key = sizes_.heads / sizes_.kv_heads;
  return shared.repeat_interleave(queries_a_key, 2)
      .narrow(2, own_heads_.begin % queries_a_key, own_heads_.size());
}

}  // namespace tessera
