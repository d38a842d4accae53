#include "models/layers/transition.h"

#include <ATen/ATen.h>

#include "models/layers/grid.h"

namespace tessera {

Transition::Transition(int64_t dim, int64_t hidden_dim, const Group& tensor, Kernels kernels)
    : norm_(register_module("layer_norm", std::make_shared<LayerNorm>(dim, kernels))),
      up_(register_module("linear_1",
                          std::make_shared<ColumnParallelLinear>(
                              dim, hidden_dim, tensor, grid::ProjectionOptions(dim, kernels)))),
      down_(register_module(
          "linear_2", std::make_shared<RowParallelLinear>(
                          hidden_dim, dim, tensor, grid::OutputOptions(hidden_dim, kernels)))) {}

at::Tensor Transition::forward(const at::Tensor& x, const Sharding& held,
                               const at::Tensor& mask) const {
  return AfterNorm(norm_->forward(x, held, norm_->Gives(held)), held, mask);
}

at::Tensor Transition::AfterNorm(const at::Tensor& x, const Sharding& held,
                                 const at::Tensor& mask) const {
  const Sharding normed = norm_->Gives(held);
  const Projection up = up_->AsProjection();
  const Placement inside = up.Gives(normed);
  const at::Tensor hidden = Project({up}, x, normed, inside)[0].relu();
  return down_->forward(hidden, held, inside) * grid::LocalMask(mask, held, x.options());
}

}  // namespace tessera
