// Attention masks: which earlier tokens a token attends to, given packed documents and a sliding
// window.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "autograd/ops/forms.h"

namespace tessera::ops {

// Returns a mask that lets each token see itself and only the `reach` [batch or 1, sequence] tokens
// before it. The mask is for queries with the dtype and device of `like`, and can be reused across
// calls. On a GPU it is dense, which Visibility::Of avoids.
at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels);

// The documents that are packed into the rows of a batch. Both tensors are [batch, sequence], on
// the host.
struct Documents {
  at::Tensor positions;  // Each token's position in its document. Undefined if nothing is packed.
  // Optional. Marks padding: identical tokens at position 0. Consecutive one-token documents of
  // padding may be merged, since attending to each other does not change their result.
  at::Tensor is_padding;
};

// The keys that each query sees: by default, itself and all earlier tokens. One Visibility can be
// reused across calls.
struct Visibility {
  // Each token sees the tokens of its own document among the last `window`, itself included. The
  // result is for queries with the dtype and device of `like`, and heads of width `head_dim`.
  static Visibility Of(const Documents& documents, int64_t length, int64_t window,
                       const at::Tensor& like, int64_t head_dim, Kernels kernels);

  Visibility() = default;
  // From AttentionMask.
  Visibility(at::Tensor given) : mask(std::move(given)) {}  // NOLINT(*-explicit-*)

  bool is_local() const { return mask.defined() || offsets.defined() || window > 0; }

  at::Tensor mask;

  // FlashAttention takes these fields in place of a mask.
  int64_t window = 0;  // 0 for none.
  at::Tensor offsets;  // The int32 start of each document in the flat batch, then the batch's end.
  int64_t longest = 0;
  double mean_keys = 0;  // The mean number of keys that a query sees, for the planner's cost.

  // Under ring attention, the other fields are for this rank's part of the sequence alone.
  struct Whole {
    at::Tensor positions;  // As in Documents.
    int64_t window = 0;
  };
  Whole whole;
};

}  // namespace tessera::ops
