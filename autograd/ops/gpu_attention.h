// The forms of attention that only a GPU has.
#pragma once

#include <ATen/core/Tensor.h>

#include "autograd/ops/ops.h"

namespace tessera::ops {

// The arguments of CausalAttention, with heads of one width.
struct AttentionArguments {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  const Visibility& visibility;
  double scale;
  bool wants_logsumexp;
};

// By one of libtorch's three back ends. The width must be a multiple of 8.
Attended GpuAttention(Form form, const AttentionArguments& in);

// LineAttention by our kernel.
at::Tensor GpuLineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& key_bias, const at::Tensor& bias);

// Between our [batch, sequence, heads, width] and libtorch's [batch, heads, sequence, width].
inline at::Tensor SwapHeadsAndSequence(const at::Tensor& x) { return x.transpose(1, 2); }

}  // namespace tessera::ops
