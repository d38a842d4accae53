#include "models/evoformer/heads.h"

#include <ATen/ATen.h>

#include "autograd/redistribute.h"
#include "models/evoformer/features.h"
#include "models/layers/grid.h"
#include "models/layers/loss.h"

namespace tessera {
namespace {

// Draws the predicted contact probabilities on the left and the true contacts on the right, with
// black for a contact.
at::Tensor DrawContacts(const at::Tensor& logits, const Sharding& held, const Batch& batch) {
  constexpr double kUnknownShade = 0.8;
  constexpr double kDividerShade = 0.5;
  const at::Tensor own =
      logits.to(at::kFloat).softmax(-1).narrow(-1, 0, kContactBins).sum(-1, /*keepdim=*/true);
  const auto length = batch.at("msa_mask")[0][0].sum().item<int64_t>();
  const auto first = [&](const at::Tensor& maps) {
    return maps[0].narrow(0, 0, length).narrow(1, 0, length).cpu();
  };
  const at::Tensor predicted = first(held.Resized(-1, 1).Whole(own).squeeze(-1));
  const at::Tensor bins = first(batch.at("distance_bins"));
  const at::Tensor truth =
      bins.ge(kContactBins).to(at::kFloat).masked_fill(bins.eq(kIgnoredTarget), kUnknownShade);
  return at::cat({1 - predicted, at::full({length, 1}, kDividerShade, at::kFloat), truth}, 1);
}

}  // namespace

EvoformerHeads::EvoformerHeads(const EvoformerOptions& options, Kernels kernels, Sum sum)
    : kernels_(kernels),
      sum_(sum),
      masked_msa_(AddHead(kMaskedMsa, options.msa_dim, kMsaClasses)),
      distogram_(AddHead(kDistogram, options.pair_dim, kDistanceBins)) {}

std::shared_ptr<Linear> EvoformerHeads::AddHead(const char* name, int64_t in, int64_t classes) {
  return register_module(name, std::make_shared<Module>())
      ->register_module("linear",
                        std::make_shared<Linear>(in, classes, grid::OutputOptions(in, kernels_)));
}

Stage::Output EvoformerHeads::forward(const MsaAndPair& x, const Sharding& msa_held,
                                      const Sharding& pair_held, const MicroBatch& batch) const {
  Stage::Output output;
  output.loss_sums[kMaskedMsa] =
      LossSum(masked_msa_->forward(x.msa, msa_held), batch.tensors.at("msa_targets"), msa_held);

  // Distances are symmetric, so add the transpose. This rank's rows of it are its columns of
  // `half`.
  const Sharding rows = pair_held.Resized(-1, kDistanceBins);
  const at::Tensor half = distogram_->forward(x.pair, pair_held);
  const at::Tensor logits =
      half +
      Redistribute(half, rows, rows.Transposed(kRowDim, kColumnDim)).transpose(kRowDim, kColumnDim);
  output.loss_sums[kDistogram] = LossSum(logits, batch.tensors.at("distance_bins"), pair_held);
  if (batch.wants_pictures && logits.size(0) > 0) {
    output.pictures["contacts"] = DrawContacts(logits, rows, batch.tensors);
  }
  return output;
}

at::Tensor EvoformerHeads::LossSum(const at::Tensor& logits, const at::Tensor& targets,
                                   const Sharding& held) const {
  const at::Tensor own_targets = grid::LocalMask(targets, held, targets.options()).squeeze(-1);
  at::Tensor losses =
      VocabParallelCrossEntropy(logits, own_targets, logits.size(-1), Group(), kernels_);
  if (sum_ == Sum::kOfSamples) {
    losses = losses.flatten(1).sum(1) / targets.ne(kIgnoredTarget).flatten(1).sum(1).clamp_min(1);
  }
  return grid::SumOverShards(losses.sum(), held);
}

}  // namespace tessera
