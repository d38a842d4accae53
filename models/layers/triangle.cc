#include "models/layers/triangle.h"

#include <ATen/ATen.h>

#include <utility>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

// [batch, channels, rows, columns]
at::Tensor ByChannel(const at::Tensor& grid) { return grid.permute({0, 3, 1, 2}).contiguous(); }

}  // namespace

at::Tensor TriangleProduct(AxialAttention::Within through, const at::Tensor& a, const at::Tensor& b,
                           const Sharding& held) {
  const bool outgoing = through == AxialAttention::kRows;
  grid::CheckWholeAlong(outgoing ? kColumnDim : kRowDim, a, held, "Triangle multiplication");
  // The ranks transpose their own parts, before the gather.
  const Sharding by_channel = held.Transposed(2, 3).Transposed(1, 2);
  const Sharding gathered = by_channel.Unsplit(outgoing ? 2 : 3, Placement::Copied());
  const at::Tensor own = ByChannel(outgoing ? a : b);
  const at::Tensor all = Redistribute(ByChannel(outgoing ? b : a), by_channel, gathered);
  return (outgoing ? own.matmul(all.mT()) : all.mT().matmul(own))
      .permute({0, 2, 3, 1})
      .contiguous();
}

TriangleMultiplication::TriangleMultiplication(AxialAttention::Within through, int64_t dim,
                                               int64_t hidden_dim, Kernels kernels)
    : through_(through),
      norm_in_(register_module("layer_norm_in", std::make_shared<LayerNorm>(dim))),
      norm_out_(register_module("layer_norm_out", std::make_shared<LayerNorm>(hidden_dim))) {
  const auto project = [&](const char* name, int64_t out) {
    return register_module(name,
                           std::make_shared<Linear>(dim, out, grid::Projection(dim, kernels)));
  };
  a_ = project("linear_a_p", hidden_dim);
  a_gate_ = project("linear_a_g", hidden_dim);
  b_ = project("linear_b_p", hidden_dim);
  b_gate_ = project("linear_b_g", hidden_dim);
  gate_ = project("linear_g", dim);
  output_ = register_module(
      "linear_z", std::make_shared<Linear>(hidden_dim, dim, grid::Output(hidden_dim, kernels)));
}

at::Tensor TriangleMultiplication::forward(const at::Tensor& pair, const Sharding& held,
                                           const at::Tensor& mask) const {
  const at::Tensor x = norm_in_->forward(pair, held);
  const auto gated = [&](const Linear& gate, const at::Tensor& values) {
    return gate.forward(x, held).sigmoid() * values;
  };
  const at::Tensor own_mask = grid::LocalMask(mask, held, x.options());
  const at::Tensor a = gated(*a_gate_, a_->forward(x, held)) * own_mask;
  const at::Tensor b = gated(*b_gate_, b_->forward(x, held)) * own_mask;
  const Sharding hidden = held.Resized(-1, a.size(-1));
  return gated(*gate_,
               output_->forward(norm_out_->forward(TriangleProduct(through_, a, b, hidden), hidden),
                                hidden));
}

TriangleAttention::TriangleAttention(AxialAttention::Within through, AxialAttentionSizes sizes,
                                     Group tensor, Kernels kernels)
    : through_(through),
      heads_(sizes.heads),
      norm_(register_module("layer_norm", std::make_shared<LayerNorm>(sizes.dim))),
      bias_(register_module("linear", std::make_shared<Linear>(
                                          sizes.dim, sizes.heads,
                                          grid::Projection(sizes.dim, kernels, /*bias=*/false)))),
      attention_(register_module(
          "mha", std::make_shared<AxialAttention>(through, sizes, std::move(tensor), kernels))) {}

at::Tensor TriangleAttention::forward(const at::Tensor& pair, const Sharding& held,
                                      const at::Tensor& mask) const {
  const at::Tensor x = norm_->forward(pair, held);
  PairBias bias{bias_->forward(x, held), held.Resized(-1, heads_)};
  // Query ij and key kj take the bias of edge ki.
  if (through_ == AxialAttention::kColumns) {
    bias = {bias.values.transpose(kRowDim, kColumnDim), bias.held.Transposed(kRowDim, kColumnDim)};
  }
  return attention_->forward(x, held, mask, bias);
}

}  // namespace tessera
