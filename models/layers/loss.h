// Cross-entropy of logits that are split by vocabulary. Only two numbers a token cross the group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "autograd/ops/ops.h"
#include "parallel/group.h"

namespace tessera {

// A target that adds nothing to the loss.
inline constexpr int64_t kIgnoredTarget = -100;

// Those that are not ignored.
int64_t CountTargets(const at::Tensor& targets);

// Each token's loss, replicated and in at least float32, from `logits` [..., vocab_size / tp] and
// replicated `targets` [...]. Any other target outside the vocabulary is an error.
at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group,
                                     Kernels kernels = Kernels::kFast);

struct ChunkedLoss {
  at::Tensor each;  // As above, but outside autograd.
  at::Tensor sum;   // Of those.
};

// The same for the logits that `x` [..., dim] times `weight` [vocab_size / tp, dim], transposed,
// would give. It holds those of `chunk` tokens at a time, and so takes the gradients at once, in
// forward. Each rank has all of `x`, and gets the part of its gradient that is due to its classes.
ChunkedLoss ChunkedCrossEntropy(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& targets, int64_t vocab_size, const Group& group,
                                int64_t chunk, Kernels kernels = Kernels::kFast);

// A chunk for that, or none if the tokens are so few that their logits and the gradient of those
// take less memory than the weight's gradient and a chunk would. `classes` are a rank's.
std::optional<int64_t> LossChunk(int64_t tokens, int64_t dim, int64_t classes,
                                 at::Device device = at::kCPU);

}  // namespace tessera
