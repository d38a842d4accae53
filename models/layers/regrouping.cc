#include "models/layers/regrouping.h"

#include <ATen/ATen.h>

#include <vector>

#include "autograd/collectives.h"
#include "autograd/redistribute.h"

namespace tessera {
namespace {

// [batch, sequence, features] to [1, capacity, features].
at::Tensor Padded(const at::Tensor& own, int64_t capacity, int64_t padding) {
  const at::Tensor tokens = own.flatten(0, 1).unsqueeze(0);
  const int64_t spare = capacity - tokens.size(1);
  TORCH_CHECK(spare >= 0, "A rank has ", tokens.size(1), " tokens, but room for ", capacity);
  return spare == 0 ? tokens : at::constant_pad_nd(tokens, {0, 0, 0, spare}, padding);
}

}  // namespace

Sharding Regrouping::Inside(const Sharding& outside) const {
  if (!groups_) return outside;
  const auto& [stream, tensor, module, capacity] = *groups_;
  return {{1, module.size() * capacity, outside.whole_shape().back()}, module, Placement::Split(1)};
}

at::Tensor Regrouping::Enter(const at::Tensor& x, const Sharding& from) const {
  if (!groups_) return x;
  return Padded(Redistribute(x, from, from.With(groups_->tensor, Placement::Split(1))),
                groups_->capacity, 0);
}

at::Tensor Regrouping::Leave(const at::Tensor& y) const {
  if (!groups_) return y;
  const Sharding own = groups_->stream.With(groups_->tensor, Placement::Split(1));
  const std::vector<int64_t> shape = own.LocalShape();
  const int64_t count = shape[0] * shape[1];
  return Redistribute((count == y.size(1) ? y : y.narrow(1, 0, count)).reshape(shape), own,
                      groups_->stream);
}

at::Tensor Regrouping::Share(const at::Tensor& ids, int64_t padding) const {
  if (!groups_) return ids;
  const auto& [stream, tensor, module, capacity] = *groups_;
  const at::Tensor own = Padded(tensor.LocalSlice(ids, 1).unsqueeze(2), capacity, padding);
  return module.AllGather(own.squeeze(2), 1, module.size() * capacity);
}

at::Tensor Regrouping::Unshare(const at::Tensor& values) const {
  if (!groups_) return values;
  const auto& [stream, tensor, module, capacity] = *groups_;
  const std::vector<int64_t>& shape = stream.whole_shape();
  const int64_t length = tensor.LocalRange(shape[1]).size();
  const at::Tensor own = Scatter(values, 1, module).narrow(1, 0, shape[0] * length);
  return Gather(own.reshape({shape[0], length}), 1, shape[1], tensor);
}

at::Tensor Regrouping::Sum(const at::Tensor& values) const {
  return groups_ ? Reduce(Scatter(values, 1, groups_->module).sum(), groups_->tensor)
                 : values.sum();
}

}  // namespace tessera
