// Lets a module run on another tensor group than the residual stream: a larger or smaller one, or
// one that only overlaps it.
//
//   const Regrouping regrouping(stream, tensor_group, mlp_group, capacity);
//   y = mlp->forward(regrouping.Enter(x, stream), regrouping.Inside(stream));
//   y = regrouping.Leave(y);
//
// Every token has one rank: the one that has it under sequence parallelism. The module sees the
// tokens of its group's ranks as one sequence that they have split, so its own gather and
// reduce-scatter do the regrouping. It must treat each token by itself.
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
  // For a module on the stream's own group. It changes nothing.
  Regrouping() = default;
  // `stream` is [batch, sequence, dim] over `tensor`. Each rank pads its tokens to `capacity`, on
  // which the ranks of `module` must agree.
  Regrouping(Sharding stream, Group tensor, Group module, int64_t capacity)
      : groups_({std::move(stream), std::move(tensor), std::move(module), capacity}) {}

  // How the module holds what is held as `outside`.
  Sharding Inside(const Sharding& outside) const;

  at::Tensor Enter(const at::Tensor& x, const Sharding& from) const;
  // From Inside(stream) to the stream.
  at::Tensor Leave(const at::Tensor& y) const;

  // Gives each rank the ids of all of the module's tokens, from replicated `ids` [batch, sequence].
  at::Tensor Share(const at::Tensor& ids, int64_t padding) const;
  // The sum over the stream's tokens of replicated `values`, which are shaped like those ids and
  // are 0 for padding.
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
