#include "models/layers/axial_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <utility>
#include <vector>

#include "autograd/redistribute.h"

namespace tessera {

AxialAttention::AxialAttention(Within within, AxialAttentionSizes sizes, Group tensor,
                               Kernels kernels)
    : within_(within), sizes_(sizes), tensor_(std::move(tensor)), kernels_(kernels) {
  TORCH_CHECK(
      sizes.dim > 0 && sizes.heads > 0 && sizes.head_dim > 0 && sizes.heads % tensor_.size() == 0,
      "Axial attention needs sizes above 0, and heads that the ", tensor_.size(),
      " tensor ranks divide, but has ", sizes.heads, " heads");
  const int64_t width = sizes.heads * sizes.head_dim;
  const auto project = [&](const char* name, bool bias) {
    return register_module(
        name, std::make_shared<ColumnParallelLinear>(
                  sizes.dim, width, tensor_, grid::ProjectionOptions(sizes.dim, kernels, bias)));
  };
  query_ = project("linear_q", false);
  key_ = project("linear_k", false);
  value_ = project("linear_v", false);
  gate_ = project("linear_g", true);
  output_ = register_module(
      "linear_o", std::make_shared<RowParallelLinear>(width, sizes.dim, tensor_,
                                                      grid::OutputOptions(width, kernels)));
}

at::Tensor AxialAttention::forward(const at::Tensor& x) const {
  return forward(x, Sharding(x.sizes().vec(), tensor_, Placement::Replicated()));
}

at::Tensor AxialAttention::forward(const at::Tensor& x, const Sharding& held,
                                   const at::Tensor& mask,
                                   const std::optional<PairBias>& bias) const {
  const int64_t along = within_ == kRows ? kColumnDim : kRowDim;
  if (x.dim() == 4 && held.Splits(along)) {
    const Sharding across = held.Unsplit(along, Placement::Split(kRowDim + kColumnDim - along));
    return Redistribute(forward(Redistribute(x, held, across), across, mask, bias), across, held);
  }
  grid::CheckWholeAlong(along, x, held, "Axial attention");
  const Projection queries = query_->AsProjection();
  const Placement inside =
      queries.Gives(held).is_split() ? Placement::Split(-1) : Placement::Replicated();
  const std::vector<at::Tensor> projected =
      Project({queries, key_->AsProjection(), value_->AsProjection(), gate_->AsProjection()}, x,
              held, inside);
  const auto heads_of = [&](const at::Tensor& features) {
    return ByLine(features.unflatten(-1, {features.size(-1) / sizes_.head_dim, sizes_.head_dim}));
  };
  const at::Tensor query = heads_of(projected[0]);
  const at::Tensor key = heads_of(projected[1]);
  const at::Tensor value = heads_of(projected[2]);
  at::Tensor key_bias;
  if (mask.defined()) {
    const at::Tensor own = grid::LocalMask(mask, held.With(tensor_, Placement::Replicated()),
                                           x.options().dtype(at::toOpMathType(x.scalar_type())));
    key_bias = ByLine(grid::KeyBias(own.squeeze(-1))).contiguous();
  }
  const at::Tensor mixed = ops::LineAttention(
      query, key, value, key_bias, bias ? OwnBias(*bias, held, inside) : at::Tensor(), kernels_);
  return output_->forward(ops::Gate(projected[3], ByLine(mixed).flatten(-2), {}, kernels_), held,
                          inside);
}

// Returns the bias for this rank's heads, [batch, heads / tp, query, key].
at::Tensor AxialAttention::OwnBias(const PairBias& bias, const Sharding& held,
                                   Placement heads) const {
  const Sharding shared =
      held.Unsplit(kRowDim, Placement::Copied()).Unsplit(kColumnDim, Placement::Copied());
  const Sharding wanted = Sharding(bias.held.whole_shape(), shared.axes()).With(tensor_, heads);
  return Redistribute(bias.values, bias.held, wanted).permute({0, 3, 1, 2});
}

at::Tensor AxialAttention::ByLine(const at::Tensor& grid) const {
  return within_ == kRows ? grid : grid.transpose(kRowDim, kColumnDim);
}

}  // namespace tessera
