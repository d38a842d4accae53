#include "models/layers/feed_forward.h"

#include <utility>

#include "autograd/redistribute.h"

namespace tessera {

FeedForward::FeedForward(int64_t dim, int64_t hidden_dim, Group group, LinearOptions options)
    : group_(std::move(group)), kernels_(options.kernels) {
  using Column = ColumnParallelLinear;
  gate_proj_ =
      register_module("gate_proj", std::make_shared<Column>(dim, hidden_dim, group_, options));
  up_proj_ = register_module("up_proj", std::make_shared<Column>(dim, hidden_dim, group_, options));
  down_proj_ = register_module(
      "down_proj", std::make_shared<RowParallelLinear>(hidden_dim, dim, group_, options));
}

at::Tensor FeedForward::forward(const at::Tensor& x, const Sharding& stream) const {
  const Sharding copied = stream.With(group_, Placement::Copied());
  const at::Tensor input = Redistribute(x, stream, copied);
  const at::Tensor gate = gate_proj_->forward(input, copied);
  const at::Tensor up = up_proj_->forward(input, copied);
  return down_proj_->forward(ops::SwiGlu(gate, up, kernels_), stream);
}

}  // namespace tessera
