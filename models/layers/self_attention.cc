#include "models/layers/self_attention.h"

#include <ATen/ATen.h>

#include <numeric>
#include <utility>

#include "autograd/collectives.h"

namespace tessera {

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
  const Group& context = groups_.context;
  const int64_t sequence = rotary.cos.dim() - 2;
  Heads heads = ProjectHeads(
      x, from,
      {context.LocalSlice(rotary.cos, sequence), context.LocalSlice(rotary.sin, sequence)});
  const Sharding mixed =
      stream.Resized(-1, output_features_)
          .With(tensor(), heads.are_sharded ? Placement::Split(-1) : Placement::Replicated());
  const at::Tensor entered = output.Enter(
      Attend(std::move(heads), rotary.cos.size(sequence), mask, dropout, cache).flatten(2), mixed);
  return output.Leave(
      o_proj_->forward(entered, output.Inside(stream),
                       output.Inside(mixed).Along(groups_.output.value_or(tensor()))));
}

at::Tensor SelfAttention::Attend(Heads heads, int64_t length, const ops::Visibility& mask,
                                 const Dropout& dropout, LayerKvCache* cache) const {
  const Group& context = groups_.context;
  const Group by_head = heads.are_sharded ? tensor() : Group();
  const int64_t query_heads = heads.qkv[0].size(2);
  for (at::Tensor& x : heads.qkv) {
    const int64_t copies = context.size() / std::gcd(x.size(2), int64_t{context.size()});
    if (copies > 1) x = x.repeat_interleave(copies, 2);
    // [batch, all of the sequence, heads / tp / cp, width]
    if (context.size() > 1) x = AllToAll(x, 1, length, 2, context);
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
  const bool continues = cache != nullptr && !cache->empty();
  if (cache != nullptr) cache->Append(qkv[1], qkv[2]);
  return AllToAll(
      continues ? cache->Attend(qkv[0], scale_, options.sinks)
                : ops::CausalAttention(qkv[0], qkv[1], qkv[2], kernels_, mask, options).output,
      2, query_heads, 1, context);
}

ops::OpUse SelfAttention::AttentionUse(int64_t head_dim) const {
  return {ops::Op::kAttention, head_dim, heads_ / tensor().size() / groups_.context.size()};
}

}  // namespace tessera
