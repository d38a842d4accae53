// Attention of some queries to some of the keys that they see, outside autograd. Ring attention
// merges such blocks by their log-sum-exps.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {

struct BlockMask {
  Visibility visibility;  // For a causal block, whose queries and keys are the same tokens.
  bool is_causal = true;
  // Otherwise all keys come before the queries. With a window, the last query sees only the last
  // `window` keys, and each query before it one more. There must then be more keys than queries.
  int64_t window = 0;
  bool has_usual_shape = true;  // If false, it is not worth compiling a kernel for.
};

// Takes the block's query, key and value again, the queries' result over all of their keys, and its
// output's gradient. Returns the block's terms of the gradients of the three.
using BlockBackward =
    std::function<Tensors(const Tensors& qkv, const AttentionResult& whole, const at::Tensor& dy)>;

struct BlockAttention {
  AttentionResult result;  // Here the log-sum-exp is [batch, sequence, heads].
  BlockBackward backward;
};

// Pads a query, key and value, in the shapes of CausalAttention, to the width that blocks need.
Tensors PaddedForBlocks(Tensors qkv);

BlockAttention AttendBlock(const Tensors& qkv, const BlockMask& mask, double scale,
                           Kernels kernels);

}  // namespace tessera::ops
