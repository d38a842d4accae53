// Direct preference optimization (Rafailov et al., 2023), on packed examples that come in pairs: a
// chosen answer and then a rejected one, each after its prompt.
//
// A pair's margin is the log-probability of the chosen answer minus that of the rejected one. A
// batch has "targets" and "positions", both [batch, sequence], and for the loss also "reference"
// [batch, sequence / 2]: the margins under the reference model, in the order of each row's pairs.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "models/model.h"

namespace tessera {

inline constexpr const char* kReferenceMargins = "reference";

// The index in its row of each token's pair, [batch, sequence]. Padding has indices after the last
// pair's.
at::Tensor PairIndices(const Batch& batch);

// Whether each of a row's [batch, sequence / 2] places holds a pair with a target.
at::Tensor HasPair(const Batch& batch);

// The pairs' margins in float64, [batch, sequence / 2], from each token's cross-entropy.
at::Tensor PairMargins(const at::Tensor& token_losses, const Batch& batch);

// The loss "dpo", and the statistics "reward_margin" and "reward_accuracy". Each is a mean over
// pairs.
std::vector<LossTerm> DpoTerms();
std::map<std::string, at::Tensor> DpoSums(const at::Tensor& margins, const Batch& batch,
                                          double beta);

}  // namespace tessera
