// An all-gather and a reduce-scatter that work on one piece while others travel.
//
// Where the members share memory nothing travels: a piece is read where its owner wrote it. Both
// are collectives, and what they call back must make none on the same group. A Range is of indices
// of `dim` in the whole tensor, and may be empty. `dim` is not negative.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "parallel/group.h"
#include "parallel/range.h"

namespace tessera {

// The piece is contiguous, and good only during the call.
using PieceVisitor = std::function<void(Range, const at::Tensor& piece)>;

// Shows `use` all of what Group::AllGather would give, beginning with this rank's slice.
void GatherInPieces(const Group& group, const at::Tensor& local, int64_t dim, int64_t size,
                    const PieceVisitor& use);

// Has `fill` write each piece of this rank's term, a tensor of `shape`, ending with its own slice.
// The result waits for the other ranks' terms, and gives that slice of the sum. Call it once,
// before the group's next collective.
[[nodiscard]] std::function<at::Tensor()> StartSumInPieces(const Group& group,
                                                           at::IntArrayRef shape, int64_t dim,
                                                           const at::TensorOptions& options,
                                                           const PieceVisitor& fill);

}  // namespace tessera
