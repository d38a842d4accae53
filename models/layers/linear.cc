#include "models/layers/linear.h"

#include <utility>
#include <vector>

#include "autograd/collectives.h"
#include "autograd/redistribute.h"

namespace tessera {

ColumnParallelLinear::ColumnParallelLinear(int64_t in, int64_t out, Group group,
                                           LinearOptions options, std::optional<Range> own_outputs)
    : group_(std::move(group)), kernels_(options.kernels), own_outputs_(own_outputs) {
  const Placement placement = own_outputs ? Placement::Replicated() : Placement::Split(0);
  weight_ = AddParameter("weight", Sharding({out, in}, group_, placement),
                         {.deviation = options.init_std});
  if (options.bias) bias_ = AddParameter("bias", Sharding({out}, group_, placement), {});
}

at::Tensor ColumnParallelLinear::forward(const at::Tensor& x) const {
  return forward(x, Sharding(x.sizes().vec(), group_, Placement::Replicated()));
}

at::Tensor ColumnParallelLinear::forward(const at::Tensor& x, const Sharding& from) const {
  CheckReady();
  // Named in turn, so that the order of their collectives does not depend on the compiler.
  const at::Tensor input = Redistribute(x, from, from.With(group_, Placement::Copied()));
  const at::Tensor weight = OwnRows(weight_);
  const at::Tensor bias = OwnRows(bias_);
  return ops::Linear(input, weight, bias, kernels_);
}

at::Tensor ColumnParallelLinear::OwnRows(const at::Tensor& parameter) const {
  if (!own_outputs_ || !parameter.defined()) return parameter;
  return Copy(parameter, group_).narrow(0, own_outputs_->begin, own_outputs_->size());
}

RowParallelLinear::RowParallelLinear(int64_t in, int64_t out, Group group, LinearOptions options)
    : group_(std::move(group)), kernels_(options.kernels) {
  weight_ = AddParameter("weight", Sharding({out, in}, group_, Placement::Split(1)),
                         {.deviation = options.init_std});
  if (options.bias) bias_ = AddParameter("bias", Sharding({out}), {});
}

at::Tensor RowParallelLinear::forward(const at::Tensor& x) const {
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() = weight_.size(0);
  return forward(x, Sharding(shape, group_, Placement::Replicated()));
}

at::Tensor RowParallelLinear::forward(const at::Tensor& x, const Sharding& to) const {
  CheckReady();
  const at::Tensor y = Redistribute(ops::Linear(x, weight_, /*bias=*/{}, kernels_),
                                    to.With(group_, Placement::Partial()), to);
  return bias_.defined() ? y + AlignWith(bias_, to) : y;
}

}  // namespace tessera
