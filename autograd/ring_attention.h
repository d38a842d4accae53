// Causal attention over a sequence that is cut into consecutive parts, one for each rank of a ring.
//
// Each pair of parts is one block of the logits, which one of its two ranks computes: at step s, a
// rank takes the block that it shares with the rank s places before it on the ring. It receives
// that rank's keys and values or, where the ring wraps around, its queries, and sends the result
// back. So all ranks have the same work, in half as many steps as there are ranks. Blocks are cut
// down to what the window and the documents leave visible.
//
// A step's transfers run during the steps before and after it. The rank's own block is computed in
// two halves, first and last, to hide the transfers at the ends.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "autograd/ops/ops.h"
#include "parallel/group.h"
#include "parallel/range.h"

namespace tessera {

// Context parallelism's two ways to attend, which combine. The members of `all_to_all` have
// consecutive slices of a sequence, which together are one part of `ring`.
struct ContextGroups {
  // Each member's part of a sequence of `length` tokens.
  std::vector<Range> RingParts(int64_t length) const;

  Group all_to_all;
  Group ring;
};

// As ops::Visibility::Of, for RingAttention on the rank that has the part `own`.
ops::Visibility RingVisibility(const ops::Documents& documents, Range own, int64_t window,
                               const at::Tensor& like, int64_t head_dim, Kernels kernels);

// The tensors and the result are this rank's part, in the shapes of ops::CausalAttention.
// `visibility` is from RingVisibility, or the default. The sinks get this part's gradient. The
// rules of autograd/collectives.h apply. There is no dropout.
at::Tensor RingAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Group& ring, const std::vector<Range>& parts, Kernels kernels,
                         const ops::Visibility& visibility, const ops::AttentionOptions& options);

}  // namespace tessera
