// Cross-entropy of logits that are split by vocabulary. Only two numbers a token cross the group.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/ops/ops.h"
#include "parallel/group.h"

namespace tessera {

// A target that adds nothing to the loss.
inline constexpr int64_t kIgnoredTarget = -100;

// Each token's loss, replicated and in at least float32, from `logits` [..., vocab_size / tp] and
// replicated `targets` [...]. Any other target outside the vocabulary is an error.
at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group,
                                     Kernels kernels = Kernels::kFast);

}  // namespace tessera
