// Which of the tokens before it a token attends to.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "autograd/ops/forms.h"

namespace tessera::ops {

// Lets each token see itself and only the `reach` [batch or 1, sequence] tokens before it. It is
// for queries of the dtype and device of `like`, and may serve any number of calls. On a GPU it is
// a dense mask, which Visibility::Of avoids.
at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels);

// The documents that are packed into the rows of a batch. Both tensors are [batch, sequence], on
// the host.
struct Documents {
  at::Tensor positions;  // Of each token in its document. Undefined if nothing is packed.
  // Optional. Marks tokens at position 0 that are all alike. Those of them that are documents of
  // their own may as well see each other.
  at::Tensor is_padding;
};

// By default, all of them. One object may serve any number of calls.
struct Visibility {
  // Those of the token's own document among the last `window`, itself included. It is for queries
  // of the dtype and device of `like`, with heads of this width.
  static Visibility Of(const Documents& documents, int64_t length, int64_t window,
                       const at::Tensor& like, int64_t head_dim, Kernels kernels);

  Visibility() = default;
  // From AttentionMask.
  Visibility(at::Tensor given) : mask(std::move(given)) {}  // NOLINT(*-explicit-*)

  bool is_local() const { return mask.defined() || offsets.defined() || window > 0; }

  at::Tensor mask;

  // In place of a mask, for FlashAttention.
  int64_t window = 0;  // 0 for none.
  at::Tensor offsets;  // Where each document starts in the flat batch, and its end, as int32.
  int64_t longest = 0;
  double mean_keys = 0;  // That a query sees. The planner charges by this.
};

}  // namespace tessera::ops
