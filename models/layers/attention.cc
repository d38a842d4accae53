#include "models/layers/attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <optional>
#include <utility>
#include <vector>

#include "autograd/collectives.h"

namespace tessera {

class Attention::NormWeight : public ShardedModule {
 public:
  NormWeight(int64_t width, bool is_zero_centered)
      : is_zero_centered_(is_zero_centered),
        weight_(AddParameter("weight", Sharding({width}), {.mean = is_zero_centered ? 0.0 : 1.0})) {
  }

  // The factors, for ranks of `group` that each normalize different heads.
  at::Tensor SharedBy(const Group& group) const {
    CheckReady();
    const at::Tensor shared = Copy(weight_, group);
    return is_zero_centered_ ? shared + 1 : shared;
  }

 private:
  bool is_zero_centered_;
  at::Tensor weight_;
};

Attention::Attention(const AttentionSizes& sizes, Group group, LinearOptions options, bool qkv_bias,
                     Group context, const std::optional<Group>& output,
                     const AttentionVariant& variant, Group ring)
    : SelfAttention(sizes.heads, {std::move(group), std::move(context), output, std::move(ring)},
                    variant.softmax, options.kernels),
      sizes_(sizes),
      variant_(variant),
      own_heads_(tensor().LocalRange(sizes.heads)) {
  const auto [dim, heads, kv_heads, head_dim] = sizes;
  TORCH_CHECK(kv_heads > 0 && heads % kv_heads == 0, "Attention needs its heads (", heads,
              ") to be a multiple of its KV heads (", kv_heads, ")");
  own_kv_heads_ = KvHeadsOf(tensor().rank());
  std::optional<Range> own_kv;
  if (kv_heads % tensor().size() != 0) {
    own_kv = {own_kv_heads_.begin * head_dim, own_kv_heads_.end * head_dim};
  }

  LinearOptions qkv = options;
  qkv.bias |= qkv_bias;
  using Column = ColumnParallelLinear;
  const int64_t query_width = (variant.output_gate ? 2 : 1) * head_dim;
  q_proj_ =
      register_module("q_proj", std::make_shared<Column>(dim, heads * query_width, tensor(), qkv));
  k_proj_ = register_module(
      "k_proj", std::make_shared<Column>(dim, kv_heads * head_dim, tensor(), qkv, own_kv));
  v_proj_ = register_module(
      "v_proj", std::make_shared<Column>(dim, kv_heads * head_dim, tensor(), qkv, own_kv));
  AddOutputProjection(head_dim, dim, options);
  if (variant.qk_norm == QkNorm::kNone) return;
  const auto norm = [&](int64_t count) {
    return std::make_shared<NormWeight>(head_dim * (variant.qk_norm == QkNorm::kWhole ? count : 1),
                                        variant.zero_centered_norm);
  };
  norms_ = {register_module("q_norm", norm(heads)), register_module("k_norm", norm(kv_heads))};
}

SelfAttention::Heads Attention::ProjectHeads(const at::Tensor& x, const Sharding& from,
                                             const RotaryEmbedding::Tables& rotary) const {
  const Projection queries = q_proj_->AsProjection();
  const bool by_head = queries.Gives(from).is_split();
  Heads heads{Project({queries, k_proj_->AsProjection(), v_proj_->AsProjection()}, x, from,
                      by_head ? Placement::Split(-1) : Placement::Replicated()),
              by_head};
  std::vector<at::Tensor>& qkv = heads.qkv;
  for (at::Tensor& part : qkv) {
    part = part.unflatten(-1, {part.size(-1) / sizes_.head_dim, sizes_.head_dim});
  }
  if (variant_.output_gate) {
    const Tensors pairs = qkv[0].unflatten(2, {qkv[0].size(2) / 2, 2}).unbind(3);
    qkv[0] = pairs[0].contiguous();
    heads.gate = pairs[1].contiguous();
  }
  const bool clips = variant_.clip > 0;
  if (norms_[0]) {
    // Clipping comes between the norm and the rotation, which then cannot be fused.
    const int64_t half = clips ? 0 : rotary.cos.size(-1);
    qkv = ops::NormRopeQkv(qkv, NormFor(heads), rotary.cos.narrow(-1, 0, half),
                           rotary.sin.narrow(-1, 0, half), kernels());
  }
  if (clips) {
    for (at::Tensor& part : qkv) part = part.clamp(-variant_.clip, variant_.clip);
  }
  if (clips || !norms_[0]) qkv = ops::RopeQkv(qkv, rotary.cos, rotary.sin, kernels());
  if (by_head) qkv = {qkv[0], ForOwnQueries(qkv[1]), ForOwnQueries(qkv[2])};
  return heads;
}

// The KV heads that serve the query heads of a rank of the tensor group.
Range Attention::KvHeadsOf(int rank) const {
  const Range queries = SplitRange(sizes_.heads, tensor().size(), rank);
  return {queries.begin * sizes_.kv_heads / sizes_.heads,
          CeilDiv(queries.end * sizes_.kv_heads, sizes_.heads)};
}

ops::QkNorm Attention::NormFor(const Heads& heads) const {
  const Group group = heads.are_sharded ? tensor() : Group();
  ops::QkNorm norm{{norms_[0]->SharedBy(group), norms_[1]->SharedBy(group)}, variant_.norm_epsilon};
  if (variant_.qk_norm == QkNorm::kPerHead) return norm;

  const at::Tensor& queries = heads.qkv[0];
  const int64_t width = sizes_.head_dim;
  norm.shares = at::empty({queries.size(2) + heads.qkv[1].size(2)},
                          queries.options().dtype(at::toOpMathType(queries.scalar_type())));
  norm.shares.narrow(0, 0, queries.size(2)).fill_(1 / static_cast<double>(sizes_.heads * width));
  const at::Tensor of_keys = norm.shares.slice(0, queries.size(2));
  const double share = 1 / static_cast<double>(sizes_.kv_heads * width);
  of_keys.fill_(share);
  if (group.size() == 1) return norm;

  // A KV head that several ranks compute is counted by the first of them.
  if (group.rank() > 0 && KvHeadsOf(group.rank() - 1).end > own_kv_heads_.begin) {
    of_keys.narrow(0, 0, 1).zero_();
  }
  const auto own = [&](const at::Tensor& weight, Range range) {
    return weight.narrow(0, range.begin * width, range.size() * width);
  };
  norm.weights = {own(norm.weights[0], own_heads_), own(norm.weights[1], own_kv_heads_)};
  norm.sum_over_ranks = [group](const at::Tensor& x) { return Copy(Reduce(x, group), group); };
  return norm;
}

std::vector<ops::OpUse> Attention::Ops() const {
  std::vector<ops::OpUse> uses = {{ops::Op::kRope}, AttentionUse(sizes_.head_dim)};
  if (norms_[0]) uses.push_back({ops::Op::kNormRope, sizes_.head_dim});
  if (variant_.output_gate) uses.push_back({ops::Op::kGate});
  return uses;
}

// If this rank's KV heads do not each serve the same number of its query heads, repeats them so
// that each query head has its own.
at::Tensor Attention::ForOwnQueries(const at::Tensor& shared) const {
  if (own_kv_heads_.size() == 1 || sizes_.kv_heads % tensor().size() == 0) return shared;
  const int64_t queries_a_key = sizes_.heads / sizes_.kv_heads;
  return shared.repeat_interleave(queries_a_key, 2)
      .narrow(2, own_heads_.begin % queries_a_key, own_heads_.size());
}

}  // namespace tessera
