// A short convolution's edge and the delta rule's state, for a sequence of which each rank of a
// context group has its SplitRange. No rank waits for another's result: each works on its own
// tokens first, and then all exchange summaries, whose size does not depend on the length.
//
// In generation, `carried` holds what earlier calls left, or is undefined, and is then advanced
// past the whole sequence on every rank. Otherwise it is null. The rules of collectives.h apply.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/differentiable.h"
#include "autograd/ops/delta_rule.h"
#include "parallel/group.h"

namespace tessera {

// Prepends the `edge` tokens that precede this rank's part to each of `parts`, which are
// [batch, this rank's part of `length`, channels]. Before the sequence's start, those are zeros.
Tensors WithEdges(const Tensors& parts, int64_t edge, int64_t length, const Group& context,
                  at::Tensor* carried = nullptr);

// The output of ops::GatedDeltaRule for this rank's tokens. `inputs.state` must be undefined.
//
// A part's outputs and last state are affine in the state that it starts from. So a rank starts
// from 0, and finds the linear terms in the same pass, from key_dim more columns that start as the
// identity and have values of 0. After one all-gather it composes the earlier parts' maps, and
// corrects its outputs by one matmul.
at::Tensor ContextDeltaRule(ops::DeltaRuleInputs inputs, const Group& context, Kernels kernels,
                            at::Tensor* carried = nullptr);

}  // namespace tessera
