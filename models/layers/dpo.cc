#include "models/layers/dpo.h"

#include <ATen/ATen.h>

#include "models/layers/loss.h"

namespace tessera {
namespace {

constexpr const char* kLoss = "dpo";
constexpr const char* kMargin = "reward_margin";
constexpr const char* kAccuracy = "reward_accuracy";
// A smaller reward is rounding noise, as at the first step, where the model is its own reference.
constexpr double kTie = 1e-9;

at::Tensor ExampleIndices(const Batch& batch) { return batch.at("positions").eq(0).cumsum(1) - 1; }

// Sums `values` [batch, sequence] over each pair's tokens.
at::Tensor SumByPair(const at::Tensor& values, const Batch& batch) {
  // A row of odd length that is all padding has one index more than it can have pairs.
  const int64_t pairs = values.size(1) / 2;
  return at::zeros({values.size(0), pairs + 1}, values.options())
      .scatter_add(1, PairIndices(batch), values)
      .narrow(1, 0, pairs);
}

}  // namespace

at::Tensor PairIndices(const Batch& batch) { return ExampleIndices(batch).floor_divide(2); }

at::Tensor HasPair(const Batch& batch) {
  return SumByPair(batch.at("targets").ne(kIgnoredTarget).to(at::kDouble), batch).gt(0);
}

at::Tensor PairMargins(const at::Tensor& token_losses, const Batch& batch) {
  const at::Tensor signs = ExampleIndices(batch).remainder(2) * 2 - 1;
  return SumByPair(token_losses.to(at::kDouble) * signs, batch);
}

std::vector<LossTerm> DpoTerms() {
  const auto pairs = [](const Batch& batch) { return HasPair(batch).sum().item<int64_t>(); };
  return {{kLoss, 1, pairs}, {kMargin, 0, pairs}, {kAccuracy, 0, pairs}};
}

std::map<std::string, at::Tensor> DpoSums(const at::Tensor& margins, const Batch& batch,
                                          double beta) {
  const at::Tensor rewards = (margins - batch.at(kReferenceMargins)) * beta;
  const at::Tensor has_pair = HasPair(batch);
  const auto sum = [&](const at::Tensor& each) { return (each * has_pair).sum(); };
  return {{kLoss, sum(at::softplus(-rewards, 1, /*threshold=*/40))},
          {kMargin, sum(rewards.detach())},
          {kAccuracy, sum(rewards.gt(kTie).to(at::kDouble))}};
}

}  // namespace tessera
