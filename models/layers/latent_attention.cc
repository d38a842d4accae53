#include "models/layers/latent_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "autograd/redistribute.h"

namespace tessera {

LatentAttention::LatentAttention(const LatentSizes& sizes, const LatentOptions& latent,
                                 AttentionGroups groups, const LinearOptions& options,
                                 const SoftmaxOptions& softmax)
    : SelfAttention(sizes.heads, std::move(groups), softmax, options.kernels),
      sizes_(sizes),
      latent_(latent) {
  const auto [dim, heads, head_dim, rope_dim] = sizes;
  // The latents are narrow, so each rank computes them whole, for its own tokens.
  const auto down = [&](int64_t out) {
    return std::make_shared<ParallelLinear>(dim, out, tensor(), Style{Style::kSequenceParallel},
                                            options);
  };
  // transformers uses this epsilon whatever the model's other norms have.
  const auto norm = [&](int64_t width) {
    return std::make_shared<RmsNorm>(width, 1e-6, kernels());
  };
  const auto up = [&](int64_t in, int64_t width) {
    return std::make_shared<ColumnParallelLinear>(
        in, heads * width, tensor(), LinearOptions{false, options.init_std, options.kernels});
  };
  if (latent.q_rank > 0) q_down_ = register_module("q_a_proj", down(latent.q_rank));
  kv_down_ = register_module("kv_a_proj_with_mqa", down(latent.kv_rank + rope_dim));
  if (q_down_) q_norm_ = register_module("q_a_layernorm", norm(latent.q_rank));
  kv_norm_ = register_module("kv_a_layernorm", norm(latent.kv_rank));
  q_up_ = q_down_ ? register_module("q_b_proj", up(latent.q_rank, head_dim))
                  : register_module("q_proj", up(dim, head_dim));
  kv_up_ = register_module("kv_b_proj", up(latent.kv_rank, head_dim - rope_dim + latent.value_dim));
  AddOutputProjection(latent.value_dim, dim, options);
}

SelfAttention::Heads LatentAttention::ProjectHeads(const at::Tensor& x, const Sharding& from,
                                                   const RotaryEmbedding::Tables& rotary) const {
  const auto [dim, all_heads, head_dim, rope_dim] = sizes_;
  const int64_t plain_dim = head_dim - rope_dim;
  const auto by_token = [&](int64_t width) {
    return from.Spanning(tensor()).With(tensor(), Placement::Split(1)).Resized(-1, width);
  };
  std::vector<Projection> downs = {kv_down_->AsProjection()};
  if (q_down_) downs.insert(downs.begin(), q_down_->AsProjection());
  const std::vector<at::Tensor> latents = Project(downs, x, from, Placement::Split(1));
  const auto kv_and_rope = latents.back().split_with_sizes({latent_.kv_rank, rope_dim}, -1);

  const bool by_head = q_up_->AsProjection().Gives(from).is_split();
  const auto expand = [&](const ColumnParallelLinear& up, const at::Tensor& input,
                          const Sharding& held, int64_t second_width) {
    const at::Tensor y = Project({up.AsProjection()}, input, held,
                                 by_head ? Placement::Split(-1) : Placement::Replicated())[0];
    const int64_t width = plain_dim + second_width;
    return y.unflatten(-1, {y.size(-1) / width, width})
        .split_with_sizes({plain_dim, second_width}, -1);
  };
  const Sharding q_held = q_down_ ? by_token(latent_.q_rank) : from;
  const Sharding kv_held = by_token(latent_.kv_rank);
  const std::vector<at::Tensor> query =
      expand(*q_up_, q_down_ ? q_norm_->forward(latents[0], q_held) : x, q_held, rope_dim);
  const std::vector<at::Tensor> key_and_value =
      expand(*kv_up_, kv_norm_->forward(kv_and_rope[0], kv_held), kv_held, latent_.value_dim);

  const Sharding rope_held = by_token(rope_dim);
  const at::Tensor shared_key =
      Redistribute(
          InHalves(kv_and_rope[1]), rope_held,
          rope_held.With(tensor(), by_head ? Placement::Copied() : Placement::Replicated()))
          .unsqueeze(2);
  // The order of a head's features does not change a dot product, so the rotated ones go first.
  const at::Tensor rotated_key = ops::Rope(shared_key, rotary.cos, rotary.sin, kernels());
  return {
      {ops::Rope(at::cat({InHalves(query[1]), query[0]}, -1), rotary.cos, rotary.sin, kernels()),
       at::cat({rotated_key.expand(query[1].sizes()), key_and_value[0]}, -1), key_and_value[1]},
      by_head};
}

// Orders the features as ops::Rope pairs them.
at::Tensor LatentAttention::InHalves(const at::Tensor& rotated) const {
  if (!latent_.interleaved_rope) return rotated;
  return rotated.unflatten(-1, {sizes_.rope_dim / 2, 2}).transpose(-1, -2).flatten(-2);
}

std::vector<ops::OpUse> LatentAttention::Ops() const {
  return {{ops::Op::kRope}, AttentionUse(std::max(sizes_.head_dim, latent_.value_dim))};
}

}  // namespace tessera
