#include "models/layers/self_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "autograd/collectives.h"
#include "autograd/ring_attention.h"

namespace tessera {
namespace {

// Pads the sequence of `x` [batch, sequence, heads, width] with zeros, or cuts it.
at::Tensor WithLength(const at::Tensor& x, int64_t length) {
  if (x.size(1) == length) return x;
  return x.size(1) > length ? x.narrow(1, 0, length)
                            : at::constant_pad_nd(x, {0, 0, 0, 0, 0, length - x.size(1)});
}

}  // namespace

SelfAttention::SelfAttention(int64_t heads, AttentionGroups groups, const SoftmaxOptions& softmax,
                             Kernels kernels)
    : heads_(heads), groups_(std::move(groups)), scale_(softmax.scale), kernels_(kernels) {
  const int ranks = groups_.tensor.size() * groups_.context.size();
  TORCH_CHECK(heads > 0 && heads % ranks == 0, "Attention needs its heads (", heads,
              ") to be a multiple of its ranks (", ranks, ")");
  if (softmax.sinks) sinks_ = AddParameter("sinks", Sharding({heads}), {});
}

void SelfAttention::AddOutputProjection(int64_t value_dim, int64_t dim,
                                        const LinearOptions& options) {
  output_features_ = heads_ * value_dim;
  o_proj_ = register_module(
      "o_proj", std::make_shared<RowParallelLinear>(output_features_, dim,
                                                    groups_.output.value_or(tensor()), options));
}

at::Tensor SelfAttention::forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                                  const RotaryEmbedding::Tables& rotary,
                                  const ops::Visibility& mask, const Regrouping& output,
                                  const Dropout& dropout, LayerKvCache* cache) const {
  CheckReady();
  const int64_t sequence = rotary.cos.dim() - 2;
  const int64_t each = groups_.context.size();
  const Range own = SplitRange(rotary.cos.size(sequence), groups_.ring.size() * each,
                               groups_.ring.rank() * each + groups_.context.rank());
  Heads heads = ProjectHeads(x, from,
                             {rotary.cos.slice(sequence, own.begin, own.end),
                              rotary.sin.slice(sequence, own.begin, own.end)});
  const Sharding mixed =
      stream.Resized(-1, output_features_)
          .With(tensor(), heads.are_sharded ? Placement::Split(-1) : Placement::Replicated());
  const at::Tensor gate = heads.gate;
  at::Tensor y =
      Attend(std::move(heads), rotary.cos.size(sequence), mask, dropout, cache).flatten(2);
  if (gate.defined()) y = ops::Gate(gate.flatten(2), y, /*mask=*/{}, kernels_);
  const at::Tensor entered = output.Enter(y, mixed);
  return output.Leave(
      o_proj_->forward(entered, output.Inside(stream),
                       output.Inside(mixed).Along(groups_.output.value_or(tensor()))));
}

at::Tensor SelfAttention::Attend(Heads heads, int64_t length, const ops::Visibility& mask,
                                 const Dropout& dropout, LayerKvCache* cache) const {
  const Group& context = groups_.context;
  const Group by_head = heads.are_sharded ? tensor() : Group();
  const int64_t query_heads = heads.qkv[0].size(2);
  const std::vector<Range> parts = ContextGroups{context, groups_.ring}.RingParts(length);
  const int64_t own = heads.qkv[0].size(1);
  const int64_t part = parts[groups_.ring.rank()].size();
  // A part at the end of a ring may be shorter, but its slices are cut as the other parts' are.
  const int64_t spanned =
      groups_.ring.size() == 1 || context.size() == 1
          ? part
          : context.size() * CeilDiv(length, int64_t{groups_.ring.size()} * context.size());
  for (at::Tensor& x : heads.qkv) {
    const int64_t copies = context.size() / std::gcd(x.size(2), int64_t{context.size()});
    if (copies > 1) x = x.repeat_interleave(copies, 2);
    // [batch, the ring's part of the sequence, heads / tp / cp, width]
    if (context.size() == 1) continue;
    x = WithLength(
        AllToAll(WithLength(x, context.LocalRange(spanned).size()), 1, spanned, 2, context), part);
  }
  ops::AttentionOptions options{.scale = scale_};
  if (sinks_.defined()) options.sinks = context.LocalSlice(Scatter(sinks_, 0, by_head), 0);
  if (dropout) {
    options.dropout = [&](const at::Tensor& probabilities) {
      return dropout(probabilities,
                     Sharding({probabilities.size(0), heads_, length, length},
                              {{by_head, Placement::Split(1)}, {context, Placement::Split(1)}}));
    };
  }
  const std::vector<at::Tensor>& qkv = heads.qkv;
  const at::Tensor mixed =
      groups_.ring.size() > 1 && !dropout && cache == nullptr
          ? RingAttention(qkv[0], qkv[1], qkv[2], groups_.ring, parts, kernels_, mask, options)
          : AttendWhole(qkv, parts, mask, options, cache);
  return WithLength(AllToAll(WithLength(mixed, spanned), 2, query_heads, 1, context), own);
}

// Dropout and the cache need all of the sequence, so for them every rank of a ring gathers it.
at::Tensor SelfAttention::AttendWhole(Tensors qkv, const std::vector<Range>& parts,
                                      ops::Visibility mask, const ops::AttentionOptions& options,
                                      LayerKvCache* cache) const {
  const Group& ring = groups_.ring;
  const int64_t length = parts.back().end;
  if (ring.size() > 1) {
    const int64_t longest = parts[0].size();
    for (at::Tensor& x : qkv) {
      x = WithLength(GatherPartial(WithLength(x, longest), 1, longest * ring.size(), ring), length);
    }
    const auto [positions, window] = mask.whole;
    mask = ops::Visibility::Of({positions}, length, window > 0 ? window : length, qkv[0],
                               std::max(qkv[0].size(3), qkv[2].size(3)),
                               options.dropout ? Kernels::kAten : kernels_);
  }
  const bool continues = cache != nullptr && !cache->empty();
  if (cache != nullptr) cache->Append(qkv[1], qkv[2]);
  const at::Tensor mixed =
      continues ? cache->Attend(qkv[0], scale_, options.sinks)
                : ops::CausalAttention(qkv[0], qkv[1], qkv[2], kernels_, mask, options).output;
  return ring.size() == 1 ? mixed
                          : mixed.slice(1, parts[ring.rank()].begin, parts[ring.rank()].end);
}

ops::OpUse SelfAttention::AttentionUse(int64_t head_dim) const {
  return {ops::Op::kAttention, head_dim, heads_ / tensor().size() / groups_.context.size()};
}

}  // namespace tessera
