#include "models/alphafold/point_attention.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>
#include <vector>

#include "autograd/redistribute.h"

namespace tessera {
namespace {

// The logits are a sum of three terms, each scaled to a variance of 1/3.
constexpr double kTermScale = std::numbers::inv_sqrt3;

}  // namespace

PointAttention::PointAttention(const AlphaFoldOptions& options, Kernels kernels)
    : options_(options.structure),
      kernels_(kernels),
      head_weights_(AddParameter("head_weights", Sharding({options_.heads}),
                                 {.mean = std::log(std::numbers::e - 1)})) {
  const auto& [layers, heads, head_dim, query_points, value_points, angle_dim, dropout] = options_;
  const int64_t single = options.evoformer.single_dim;
  const int64_t pair = options.evoformer.pair_dim;
  const auto add = [&](Module& parent, const char* name, int64_t in, int64_t out) {
    return parent.register_module(
        name, std::make_shared<Linear>(in, out, grid::ProjectionOptions(in, kernels)));
  };
  const auto add_points = [&](const char* name, int64_t points) {
    return add(*register_module(name, std::make_shared<Module>()), "linear", single,
               3 * options_.heads * points);
  };
  queries_ = add(*this, "linear_q", single, heads * head_dim);
  query_points_ = add_points("linear_q_points", query_points);
  keys_and_values_ = add(*this, "linear_kv", single, 2 * heads * head_dim);
  key_and_value_points_ = add_points("linear_kv_points", query_points + value_points);
  bias_ = add(*this, "linear_b", pair, heads);
  output_ = add(*this, "linear_out", heads * (head_dim + 4 * value_points + pair), single);
}

at::Tensor PointAttention::BiasOf(const at::Tensor& pair, const at::Tensor& mask,
                                  const ResidueRows& rows) const {
  const at::Tensor keys = grid::KeyBias(mask.to(pair.dtype())).unsqueeze(1).unsqueeze(1);
  return keys.add(bias_->forward(pair, rows.pair()).permute({0, 3, 1, 2}), kTermScale).contiguous();
}

at::Tensor PointAttention::forward(const at::Tensor& single, const Frames& frames,
                                   const at::Tensor& pair, const at::Tensor& bias,
                                   const ResidueRows& rows) const {
  CheckReady();
  const auto& [layers, heads, head_dim, query_points, value_points, angle_dim, dropout] = options_;
  const Sharding held = rows.Of(single);
  const std::vector<at::Tensor> projected = Linear::Together(
      {queries_.get(), query_points_.get(), keys_and_values_.get(), key_and_value_points_.get()},
      single, held);
  // From all x, all y and all z, to [batch, residues, heads, 3 * points].
  const auto global = [&](const at::Tensor& local, int64_t points) {
    return frames.ToGlobal(local.unflatten(-1, {3, options_.heads * points}).mT())
        .unflatten(2, {options_.heads, points})
        .flatten(3);
  };
  const std::vector<at::Tensor> scalars =
      projected[2].unflatten(-1, {heads, 2, head_dim}).unbind(3);
  const std::vector<at::Tensor> points =
      global(projected[3], query_points + value_points)
          .split_with_sizes({3 * query_points, 3 * value_points}, -1);

  // -|q - k|^2 / 2 is q.k - |k|^2 / 2, but for a term that the softmax ignores. So one matmul gives
  // the scalar and the point logits together.
  const at::Tensor weights = at::softplus(AlignWith(head_weights_, held)).unsqueeze(-1) *
                             (kTermScale / std::sqrt(4.5 * static_cast<double>(query_points)));
  const at::Tensor queries =
      at::cat({projected[0].unflatten(-1, {heads, head_dim}) * (kTermScale / std::sqrt(head_dim)),
               at::constant_pad_nd(global(projected[1], query_points), {0, 1}, -0.5) * weights},
              -1);
  const std::vector<at::Tensor> all =
      rows.All(at::cat({scalars[0], points[0], points[0].square().sum(-1, /*keepdim=*/true),
                        scalars[1], points[1]},
                       -1))
          .transpose(1, 2)
          .split_with_sizes({queries.size(-1), head_dim + 3 * value_points}, -1);
  const at::Tensor probabilities =  // [batch, heads, own residues, R]
      (ops::BatchedMatmul(queries.transpose(1, 2), all[0].mT(), kernels_) + bias).softmax(-1);

  const std::vector<at::Tensor> mixed = ops::BatchedMatmul(probabilities, all[1], kernels_)
                                            .transpose(1, 2)
                                            .split_with_sizes({head_dim, 3 * value_points}, -1);
  const at::Tensor local = frames.ToLocal(mixed[1].unflatten(-1, {value_points, 3}).flatten(2, 3));
  const at::Tensor of_pair = ops::BatchedMatmul(probabilities.transpose(1, 2), pair, kernels_);
  return output_->forward(at::cat({mixed[0].flatten(2), local.mT().flatten(2), Lengths(local, 1e-8),
                                   of_pair.flatten(2)},
                                  -1),
                          held);
}

}  // namespace tessera
