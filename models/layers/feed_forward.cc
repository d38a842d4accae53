#include "models/layers/feed_forward.h"

#include <vector>

namespace tessera {

FeedForward::FeedForward(int64_t dim, int64_t hidden_dim, const Group& group, LinearOptions options)
    : kernels_(options.kernels) {
  using Column = ColumnParallelLinear;
  gate_proj_ =
      register_module("gate_proj", std::make_shared<Column>(dim, hidden_dim, group, options));
  up_proj_ = register_module("up_proj", std::make_shared<Column>(dim, hidden_dim, group, options));
  down_proj_ = register_module(
      "down_proj", std::make_shared<RowParallelLinear>(hidden_dim, dim, group, options));
}

at::Tensor FeedForward::forward(const at::Tensor& x, const Sharding& from,
                                const Sharding& stream) const {
  const Projection gate = gate_proj_->AsProjection();
  const Placement hidden = gate.Gives(from);
  const std::vector<at::Tensor> both = Project({gate, up_proj_->AsProjection()}, x, from, hidden);
  return down_proj_->forward(ops::SwiGlu(both[0], both[1], kernels_), stream, hidden);
}

}  // namespace tessera
