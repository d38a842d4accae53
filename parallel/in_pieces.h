// An all-gather and a reduce-scatter that overlap communication with computation: the caller
// computes on one piece of the tensor while other pieces are in flight.
//
//   GatherInPieces(group, x, /*dim=*/0, rows, [&](Range range, const at::Tensor& piece) {
//     y.narrow(0, range.begin, range.size()).copy_(at::matmul(piece, weight));
//   });
//
// If the ranks share memory, nothing is sent: a piece is read where its owner wrote it. Both
// functions are collectives, and their callbacks must not call a collective on the same group. A
// Range holds indices of `dim` in the whole tensor, and may be empty. `dim` must not be negative.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "parallel/group.h"
#include "parallel/range.h"

namespace tessera {

// `piece` is contiguous, and valid only until the callback returns.
using PieceVisitor = std::function<void(Range, const at::Tensor& piece)>;

// Calls `use` on each piece of the tensor that Group::AllGather would return, beginning with this
// rank's slice.
void GatherInPieces(const Group& group, const at::Tensor& local, int64_t dim, int64_t size,
                    const PieceVisitor& use);

// Starts a reduce-scatter of a tensor of `shape`. Calls `fill` to write each piece of this rank's
// term of the sum, ending with this rank's own slice. The returned function waits for the other
// ranks' terms, and returns this rank's slice of the sum. Call it exactly once, before the group's
// next collective.
[[nodiscard]] std::function<at::Tensor()> StartSumInPieces(const Group& group,
                                                           at::IntArrayRef shape, int64_t dim,
                                                           const at::TensorOptions& options,
                                                           const PieceVisitor& fill);

}  // namespace tessera
