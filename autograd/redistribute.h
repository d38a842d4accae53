// Moves a tensor from one sharding to another, with whatever collectives that takes.
//
//   const Sharding by_sequence({batch, length, dim}, group, Placement::Split(1));
//   x = Redistribute(x, by_sequence, by_sequence.With(group, Placement::Copied()));
#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/sharding.h"

namespace tessera {

// `from` and `to` must have the same whole shape and the same groups in the same order. It is
// differentiable, and free where they agree.
at::Tensor Redistribute(const at::Tensor& x, const Sharding& from, const Sharding& to);

// Makes a replicated `weight`, which spans the last dim of a tensor held as `use`, ready to be
// combined with this rank's part of that tensor. Every rank then gets its whole gradient.
at::Tensor AlignWith(const at::Tensor& weight, const Sharding& use);

}  // namespace tessera
