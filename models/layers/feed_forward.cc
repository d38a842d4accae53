#include "models/layers/feed_forward.h"

#include <vector>

namespace tessera {

FeedForward::FeedForward(int64_t dim, int64_t hidden_dim, const Group& group, LinearOptions options,
                         Activation activation, bool gated)
    : activation_(activation), kernels_(options.kernels) {
  const auto up = [&] {
    return std::make_shared<ColumnParallelLinear>(dim, hidden_dim, group, options);
  };
  if (gated) gate_proj_ = register_module("gate_proj", up());
  up_proj_ = register_module("up_proj", up());
  down_proj_ = register_module(
      "down_proj", std::make_shared<RowParallelLinear>(hidden_dim, dim, group, options));
}

at::Tensor FeedForward::forward(const at::Tensor& x, const Sharding& from,
                                const Sharding& stream) const {
  std::vector<Projection> projections = {up_proj_->AsProjection()};
  if (gate_proj_) projections.insert(projections.begin(), gate_proj_->AsProjection());
  const Placement hidden = projections[0].Gives(from);
  const std::vector<at::Tensor> y = Project(projections, x, from, hidden);
  return down_proj_->forward(
      gate_proj_ ? ops::Glu(activation_, y[0], y[1], kernels_) : ops::Activate(activation_, y[0]),
      stream, hidden);
}

}  // namespace tessera
