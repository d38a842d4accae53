// Collectives that autograd can differentiate.
//
//   x = GatherPartial(x, /*dim=*/1, length, tensor_group);  // Every rank now has every token.
//
// All ranks of the group must call the same function in the same order, and either all or none must
// run its backward. Neither inputs nor incoming gradients are modified, though a result may share
// its input's memory. A dim may be negative, and is divided among the ranks by SplitRange.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "parallel/group.h"

namespace tessera {

// The identity. Backward is an all-reduce: use it when each rank has the same `x` and goes on to do
// different work with it.
at::Tensor Copy(const at::Tensor& x, const Group& group);

// Copy for several tensors of one dtype, with one all-reduce for all of their gradients.
std::vector<at::Tensor> CopyAll(const std::vector<at::Tensor>& tensors, const Group& group);

// All-reduces `x` (a sum). Backward is the identity: use it when all ranks do the same work with
// the result.
at::Tensor Reduce(const at::Tensor& x, const Group& group);

// Keeps this rank's slice of a replicated `x`. Backward is an all-gather.
at::Tensor Scatter(const at::Tensor& x, int64_t dim, const Group& group);

// All-gathers the ranks' slices along `dim` to its whole `size`. Backward keeps this rank's slice:
// use it when all ranks do the same work with the result.
at::Tensor Gather(const at::Tensor& x, int64_t dim, int64_t size, const Group& group);

// All-gathers as Gather does. Backward is a reduce-scatter: use it when each rank goes on to do
// different work with the result.
at::Tensor GatherPartial(const at::Tensor& x, int64_t dim, int64_t size, const Group& group);

// Sums over ranks and keeps this rank's slice. Backward is an all-gather.
at::Tensor ReduceScatter(const at::Tensor& x, int64_t dim, const Group& group);

// Reshards `x` from `from_dim`, whose whole size is `from_size`, to `to_dim`.
at::Tensor AllToAll(const at::Tensor& x, int64_t from_dim, int64_t from_size, int64_t to_dim,
                    const Group& group);

// Sends rank i the next send_rows[i] rows of `x`. The result has receive_rows[i] rows from each
// rank i in turn.
at::Tensor AllToAllRows(const at::Tensor& x, const std::vector<int64_t>& send_rows,
                        const std::vector<int64_t>& receive_rows, const Group& group);

// An asynchronous collective in flight. Wait returns its result, and throws if called twice.
class [[nodiscard]] Pending {
 public:
  explicit Pending(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  at::Tensor Wait();

 private:
  std::function<at::Tensor()> finish_;
};

// An asynchronous AllToAll, which overlaps whatever is computed before Wait. Backward mirrors this:
// the gradient's all-to-all overlaps the backward of the same work.
Pending StartAllToAll(const at::Tensor& x, int64_t from_dim, int64_t from_size, int64_t to_dim,
                      const Group& group);

// The same for AllToAllRows.
Pending StartAllToAllRows(const at::Tensor& x, const std::vector<int64_t>& send_rows,
                          const std::vector<int64_t>& receive_rows, const Group& group);

// Returns the `x` of group rank `root` on every rank. On other ranks `x` supplies only the shape.
// In backward the root gets the sum of all ranks' gradients, and the others get zeros.
at::Tensor Broadcast(const at::Tensor& x, int root, const Group& group);

}  // namespace tessera
