#include "models/layers/linear.h"

#include <utility>
#include <vector>

#include "autograd/collectives.h"
#include "autograd/redistribute.h"

namespace tessera {
namespace {

// Makes a parameter ready for this rank's share of the work on a tensor that is held so.
at::Tensor SharedBy(const Sharding& held, const at::Tensor& parameter) {
  TORCH_CHECK(!held.Splits(-1), "Only a linear layer's own group may split its features");
  return parameter.defined() ? AlignWith(parameter, held) : parameter;
}

// Each is named in turn, so that the order of their collectives does not depend on the compiler.
at::Tensor Apply(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                 const Sharding& held, Kernels kernels) {
  const at::Tensor shared_weight = SharedBy(held, weight);
  const at::Tensor shared_bias = SharedBy(held, bias);
  return ops::Linear(x, shared_weight, shared_bias, kernels);
}

}  // namespace

Linear::Linear(int64_t in, int64_t out, LinearOptions options)
    : kernels_(options.kernels),
      weight_(AddParameter("weight", Sharding({out, in}), {.deviation = options.init_std})) {
  if (options.bias) bias_ = AddParameter("bias", Sharding({out}), {});
}

at::Tensor Linear::forward(const at::Tensor& x, const Sharding& held) const {
  CheckReady();
  return Apply(x, weight_, bias_, held, kernels_);
}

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
  const at::Tensor input = Redistribute(x, from, from.With(group_, Placement::Copied()));
  const at::Tensor weight = OwnRows(weight_);
  const at::Tensor bias = OwnRows(bias_);
  return Apply(input, weight, bias, from.With(group_, Placement::Replicated()), kernels_);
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
  const at::Tensor part =
      Apply(x, weight_, /*bias=*/{}, to.With(group_, Placement::Replicated()), kernels_);
  const at::Tensor y = Redistribute(part, to.With(group_, Placement::Partial()), to);
  return bias_.defined() ? y + AlignWith(bias_, to) : y;
}

}  // namespace tessera
