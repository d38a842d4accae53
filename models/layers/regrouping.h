// Lets a module use a different tensor-parallel group from the residual stream's: a larger or
// smaller group, or one that only overlaps it.
//
//   const Regrouping regrouping(stream, tensor_group, mlp_group, capacity);
//   y = mlp->forward(regrouping.Enter(x, stream), regrouping.Inside(stream));
//   y = regrouping.Leave(y);
//
// Each token is owned by the rank that has it under sequence parallelism. The module sees the
// tokens of all ranks in its group as one sharded sequence, so its own all-gather and
// reduce-scatter do the regrouping. The module must process each token independently.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

class Regrouping {
 public:
  // The identity, for a module on the stream's own group.
  Regrouping() = default;
  // `stream` is the sharding of [batch, sequence, dim] over `tensor`. Each rank pads its tokens to
  // `capacity`, which must be the same on all ranks of `module`.
  Regrouping(Sharding stream, Group tensor, Group module, int64_t capacity)
      : groups_({std::move(stream), std::move(tensor), std::move(module), capacity}) {}

  // The sharding, inside the module, of a tensor that is sharded as `outside` in the stream.
  Sharding Inside(const Sharding& outside) const;

  // Converts `x` from the sharding `from` to Inside(from).
  at::Tensor Enter(const at::Tensor& x, const Sharding& from) const;
  // Converts `y` from Inside(stream) back to the stream's sharding.
  at::Tensor Leave(const at::Tensor& y) const;

  // All-gathers the ids of all of the module's tokens, from replicated `ids` [batch, sequence].
  at::Tensor Share(const at::Tensor& ids, int64_t padding) const;
  // The inverse of Share, for differentiable per-token `values`.
  at::Tensor Unshare(const at::Tensor& values) const;

  // Sums per-token `values` over the stream's own tokens. `values` is replicated, is shaped like
  // the result of Share, and is 0 for padding.
  at::Tensor Sum(const at::Tensor& values) const;

 private:
  struct Groups {
    Sharding stream;
    Group tensor;
    Group module;
    int64_t capacity;
  };

  std::optional<Groups> groups_;
};

}  // namespace tessera
