// Cross-entropy of logits that are sharded by vocabulary. The ranks exchange only two numbers per
// token.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "autograd/ops/ops.h"
#include "parallel/group.h"

namespace tessera {

// A target that adds nothing to the loss.
inline constexpr int64_t kIgnoredTarget = -100;

// The number of targets that are not kIgnoredTarget.
int64_t CountTargets(const at::Tensor& targets);

// Returns each token's loss, replicated and in at least float32, from `logits`
// [..., vocab_size / tp] and replicated `targets` [...]. It is a collective. A target outside the
// vocabulary, other than kIgnoredTarget, is an error.
at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group,
                                     Kernels kernels = Kernels::kFast);

struct LossExtras {
  bool hits = false;
  double z_loss_weight = 0;
};

// All but `sum` have the shape of the targets, and no gradient.
struct SummedLoss {
  at::Tensor each;  // Each token's cross-entropy.
  at::Tensor sum;   // The sum of `each` and of the weighted `z_losses`.
  // The extras, if they were asked for: whether the target is the likeliest token, the first among
  // equals, and the square of the logits' log-sum-exp, or 0 for an ignored target.
  at::Tensor hits;
  at::Tensor z_losses;
};

// The arguments are those of VocabParallelCrossEntropy.
SummedLoss SummedCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                              int64_t vocab_size, const Group& group, Kernels kernels,
                              const LossExtras& extras);

// The output layer fused with its cross-entropy. The logits are `x` [..., dim] times `weight`
// [vocab_size / tp, dim], transposed. Only the logits of `chunk` tokens exist at a time, so the
// gradients are computed during forward. Each rank has all of `x`, and gets the partial gradient
// that comes from its shard of the vocabulary. On a CPU, ignored targets cost nothing.
SummedLoss ChunkedCrossEntropy(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& targets, int64_t vocab_size, const Group& group,
                               int64_t chunk, Kernels kernels = Kernels::kFast,
                               const LossExtras& extras = {});

// Like ChunkedCrossEntropy, but each token's loss is differentiable. Backward computes the logits
// again.
at::Tensor ChunkedTokenLosses(const at::Tensor& x, const at::Tensor& weight,
                              const at::Tensor& targets, int64_t vocab_size, const Group& group,
                              int64_t chunk, Kernels kernels = Kernels::kFast);

// Returns a chunk size for ChunkedCrossEntropy, or nullopt if there are so few tokens that all
// their logits, with their gradient, take less memory than one chunk and the weight's gradient
// would. `classes` is the size of one rank's shard of the vocabulary.
std::optional<int64_t> LossChunk(int64_t tokens, int64_t dim, int64_t classes,
                                 at::Device device = at::kCPU);

}  // namespace tessera
