// Rotary position embedding (RoPE), alone or fused with QK-norm. Like the ops in ops.h, these are
// differentiable and accept any size of 0.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "autograd/ops/forms.h"

namespace tessera::ops {

// For i below `half`, rotates feature i of each head of x [batch, sequence, heads, head_dim] with
// feature i + half, and passes any further features through. `cos` and `sin` are [sequence, half]
// or [batch, sequence, half], in at least float32.
at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, Kernels kernels);

// Rope on the queries and keys of `qkv`, as one op that passes the values through unchanged.
std::vector<at::Tensor> RopeQkv(const std::vector<at::Tensor>& qkv, const at::Tensor& cos,
                                const at::Tensor& sin, Kernels kernels);

// RMSNorms of the queries and of the keys.
struct QkNorm {
  bool spans_heads() const { return shares.defined(); }

  // For a norm of each head they are [head_dim], and for one that spans the heads
  // [heads * head_dim].
  std::array<at::Tensor, 2> weights;
  double epsilon = 0;

  // The rest is for a norm that spans the heads, some of which may be on other ranks.

  // [query heads + key heads], in at least float32. Each head's sum of squares times its share adds
  // to the mean square. The share is 1 over the whole width of its norm, or 0 if another rank
  // counts the head.
  at::Tensor shares;
  // Sums a tensor over the ranks, and likewise its gradient.
  std::function<at::Tensor(const at::Tensor&)> sum_over_ranks = std::identity();
};

// RopeQkv, after `norm`. The queries and keys are written once, and a norm of each head also reads
// them once.
std::vector<at::Tensor> NormRopeQkv(const std::vector<at::Tensor>& qkv, const QkNorm& norm,
                                    const at::Tensor& cos, const at::Tensor& sin, Kernels kernels);

}  // namespace tessera::ops
