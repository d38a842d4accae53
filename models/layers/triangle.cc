#include "models/layers/triangle.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

// Transposes a grid to [batch, channels, rows, columns].
at::Tensor ByChannel(const at::Tensor& grid, Kernels kernels) {
  return ops::Transpose(grid.flatten(1, 2), kernels).unflatten(2, grid.sizes().slice(1, 2));
}

}  // namespace

at::Tensor TriangleProduct(AxialAttention::Within through, const at::Tensor& a, const at::Tensor& b,
                           const Sharding& held, Kernels kernels) {
  const bool outgoing = through == AxialAttention::kRows;
  grid::CheckWholeAlong(outgoing ? kColumnDim : kRowDim, a, held, "Triangle multiplication");
  // Each rank transposes its own shard, before the all-gather.
  const Sharding by_channel = held.Transposed(2, 3).Transposed(1, 2);
  const Sharding gathered = by_channel.Unsplit(outgoing ? 2 : 3, Placement::Copied());
  const at::Tensor own = ByChannel(outgoing ? a : b, kernels);
  const at::Tensor all = Redistribute(ByChannel(outgoing ? b : a, kernels), by_channel, gathered);
  const at::Tensor product = outgoing ? ops::BatchedMatmul(own, all.mT(), kernels)
                                      : ops::BatchedMatmul(all.mT(), own, kernels);
  return ops::Transpose(product.flatten(2), kernels).unflatten(1, product.sizes().slice(2));
}

TriangleMultiplication::TriangleMultiplication(AxialAttention::Within through, int64_t dim,
                                               int64_t hidden_dim, Kernels kernels)
    : through_(through),
      kernels_(kernels),
      norm_in_(register_module("layer_norm_in", std::make_shared<LayerNorm>(dim, kernels))),
      norm_out_(
          register_module("layer_norm_out", std::make_shared<LayerNorm>(hidden_dim, kernels))) {
  const auto project = [&](const char* name, int64_t out) {
    return register_module(
        name, std::make_shared<Linear>(dim, out, grid::ProjectionOptions(dim, kernels)));
  };
  // Registered in order of use, so that they are adjacent in a data-parallel bucket and fuse into
  // one matmul.
  a_gate_ = project("linear_a_g", hidden_dim);
  a_ = project("linear_a_p", hidden_dim);
  b_gate_ = project("linear_b_g", hidden_dim);
  b_ = project("linear_b_p", hidden_dim);
  gate_ = project("linear_g", dim);
  output_ = register_module(
      "linear_z",
      std::make_shared<Linear>(hidden_dim, dim, grid::OutputOptions(hidden_dim, kernels)));
}

at::Tensor TriangleMultiplication::forward(const at::Tensor& pair, const Sharding& held,
                                           const at::Tensor& mask) const {
  return AfterNorm(norm_in_->forward(pair, held), held, mask);
}

at::Tensor TriangleMultiplication::AfterNorm(const at::Tensor& x, const Sharding& held,
                                             const at::Tensor& mask) const {
  const std::vector<at::Tensor> projected =
      Linear::Together({a_gate_.get(), a_.get(), b_gate_.get(), b_.get(), gate_.get()}, x, held);
  const at::Tensor own_mask = grid::LocalMask(mask, held, x.options());
  // With more samples, the channels would lie outside the batch dim.
  const bool by_channel = x.size(0) == 1;
  const at::Tensor a = ops::Gate(projected[0], projected[1], own_mask, kernels_, by_channel);
  const at::Tensor b = ops::Gate(projected[2], projected[3], own_mask, kernels_, by_channel);
  const Sharding hidden = held.Resized(-1, a.size(-1));
  const at::Tensor normed =
      norm_out_->forward(TriangleProduct(through_, a, b, hidden, kernels_), hidden);
  return ops::Gate(projected[4], output_->forward(normed, hidden), {}, kernels_);
}

TriangleAttention::TriangleAttention(AxialAttention::Within through, AxialAttentionSizes sizes,
                                     Group tensor, Kernels kernels)
    : through_(through),
      heads_(sizes.heads),
      norm_(register_module("layer_norm", std::make_shared<LayerNorm>(sizes.dim, kernels))),
      bias_(register_module(
          "linear",
          std::make_shared<Linear>(sizes.dim, sizes.heads,
                                   grid::ProjectionOptions(sizes.dim, kernels, /*bias=*/false)))),
      attention_(register_module(
          "mha", std::make_shared<AxialAttention>(through, sizes, std::move(tensor), kernels))) {}

at::Tensor TriangleAttention::forward(const at::Tensor& pair, const Sharding& held,
                                      const at::Tensor& mask) const {
  return AfterNorm(norm_->forward(pair, held), held, mask);
}

at::Tensor TriangleAttention::AfterNorm(const at::Tensor& x, const Sharding& held,
                                        const at::Tensor& mask) const {
  PairBias bias{bias_->forward(x, held), held.Resized(-1, heads_)};
  // Query ij and key kj take the bias of edge ki.
  if (through_ == AxialAttention::kColumns) {
    bias = {bias.values.transpose(kRowDim, kColumnDim), bias.held.Transposed(kRowDim, kColumnDim)};
  }
  return attention_->forward(x, held, mask, bias);
}

}  // namespace tessera
