#include "models/alphafold/heads.h"

#include <ATen/ATen.h>

#include <functional>
#include <map>
#include <string>

#include "models/alphafold/features.h"
#include "models/alphafold/scores.h"
#include "models/alphafold/structure_losses.h"
#include "models/layers/loss.h"

namespace tessera {
namespace {

constexpr int64_t kPlddtBins = 50;
constexpr int64_t kErrorBins = 64;
constexpr double kErrorBinWidth = 0.5;

// A residue's row of a prediction has its atoms, its pLDDT, and perhaps its pTM and aligned errors.
constexpr int64_t kPackedAtoms = 3 * kAtoms;

at::Tensor HasStructure(const Batch& batch) { return batch.at("atom_mask").flatten(1).any(1); }

// A residue's frame takes its N, C-alpha and C, which some files lack.
at::Tensor HasFrames(const Batch& batch) {
  return batch.at("atom_mask").slice(2, kNitrogen, kCarbon + 1).all(2).any(1);
}

// The heads for confidence learn only from crystal and cryo-EM structures of good resolution.
at::Tensor IsWellResolved(const Batch& batch) {
  const at::Tensor& resolution = batch.at("resolution");
  return HasStructure(batch) & resolution.ge(0.1) & resolution.le(3);
}

auto Counting(const std::function<at::Tensor(const Batch&)>& has_term) {
  return [has_term](const Batch& batch) { return has_term(batch).sum().item<int64_t>(); };
}

auto CountingTargets(const char* name) {
  return Counting(
      [name](const Batch& batch) { return batch.at(name).ne(kIgnoredTarget).flatten(1).any(1); });
}

// The centres of as many bins of this width as `like` has in its last dim.
at::Tensor BinCentres(const at::Tensor& like, double width) {
  return (at::arange(like.size(-1), like.options()) + 0.5) * width;
}

// The distance between each predicted and true C-alpha, in the frames of this rank's residues.
at::Tensor AlignedErrorBins(const Frames& own, const at::Tensor& points, const Frames& truth,
                            const ResidueRows& rows) {
  const at::NoGradGuard no_grad;
  const Frames own_truth = truth.Map([&](const at::Tensor& x) { return rows.Own(x); });
  const at::Tensor errors = Lengths(
      own.ToLocal(points.unsqueeze(1)) - own_truth.ToLocal(truth.translation.unsqueeze(1)), 0);
  return (errors / kErrorBinWidth).nan_to_num().ceil().clamp_max(kErrorBins - 1).to(at::kLong);
}

// The sums over the samples of lDDT, the TM-score and the RMSD.
void AddScores(const at::Tensor& points, const Conformation& truth, const LddtChecks& checks,
               const ResidueRows& rows, Stage::Output& output) {
  const at::Tensor counts = rows.Sum(at::stack({checks.passed.sum(1), checks.made.sum(1)}));
  output.loss_sums["lddt_ca"] = (counts[0] / counts[1].clamp_min(1)).sum();
  const at::Tensor predicted = points.cpu();
  const at::Tensor wanted = truth.atoms.select(2, kAlphaCarbon).cpu();
  const at::Tensor mask = truth.mask.select(2, kAlphaCarbon).cpu().gt(0);
  Superposed sums;
  for (int64_t i = 0; i < mask.size(0); ++i) {
    if (!mask[i].any().item<bool>()) continue;
    const Superposed one = Superpose(predicted[i].index({mask[i]}), wanted[i].index({mask[i]}));
    sums = {sums.tm_score + one.tm_score, sums.rmsd + one.rmsd};
  }
  output.loss_sums["tm_score"] = at::full({}, sums.tm_score, counts.options());
  output.loss_sums["rmsd"] = at::full({}, sums.rmsd, counts.options());
}

}  // namespace

class AlphaFoldHeads::PlddtHead : public ShardedModule {
 public:
  PlddtHead(int64_t dim, int64_t hidden_dim, Kernels kernels)
      : norm_(register_module("layer_norm", std::make_shared<LayerNorm>(dim, kernels))) {
    const auto add = [&](const char* name, int64_t in, int64_t out) {
      layers_.push_back(register_module(
          name, std::make_shared<Linear>(in, out, grid::ProjectionOptions(in, kernels))));
    };
    add("linear_1", dim, hidden_dim);
    add("linear_2", hidden_dim, hidden_dim);
    add("linear_3", hidden_dim, kPlddtBins);
  }

  at::Tensor forward(const at::Tensor& single, const ResidueRows& rows) const {
    const Sharding held = rows.Of(single);
    const at::Tensor hidden = layers_[0]->forward(norm_->forward(single, held), held).relu();
    return layers_[2]->forward(layers_[1]->forward(hidden, held).relu(), held);
  }

  bool needs_float32() const override { return true; }

 private:
  std::shared_ptr<LayerNorm> norm_;
  std::vector<std::shared_ptr<Linear>> layers_;
};

AlphaFoldHeads::AlphaFoldHeads(const AlphaFoldOptions& options, Kernels kernels)
    : EvoformerHeads(options.evoformer, kernels, Sum::kOfSamples),
      options_(options),
      kernels_(kernels),
      plddt_(register_module("plddt", std::make_shared<PlddtHead>(options.evoformer.single_dim,
                                                                  options.plddt_dim, kernels))),
      resolved_(AddHead("experimentally_resolved", options.evoformer.single_dim, kAtomKinds)) {
  if (options.aligned_error_weight > 0) {
    aligned_error_ = AddHead("tm", options.evoformer.pair_dim, kErrorBins);
  }
}

std::vector<LossTerm> AlphaFoldHeads::Terms() const {
  const AlphaFoldOptions& o = options_;
  std::vector<LossTerm> terms = {
      {"backbone_fape", o.backbone_fape_weight, Counting(HasFrames)},
      {"side_chain_fape", o.side_chain_fape_weight, Counting(HasFrames)},
      {"torsion", o.torsion_weight, Counting(HasStructure)},
      {.name = "violation",
       .weight = o.violation_weight,
       .count = Counting(HasStructure),
       .only_in_validation = o.violation_weight == 0},
      {kDistogram, o.evoformer.distogram_weight, CountingTargets("distance_bins")},
      {kMaskedMsa, o.evoformer.masked_msa_weight, CountingTargets("msa_targets")},
      {"plddt", o.plddt_weight, Counting(IsWellResolved)},
      {"resolved", o.resolved_weight, Counting(IsWellResolved)}};
  if (aligned_error_) {
    const auto has_it = [](const Batch& batch) { return IsWellResolved(batch) & HasFrames(batch); };
    terms.push_back({"aligned_error", o.aligned_error_weight, Counting(has_it)});
  }
  for (const char* const name : {"lddt_ca", "tm_score", "rmsd"}) {
    terms.push_back(
        {.name = name, .weight = 0, .count = Counting(HasStructure), .only_in_validation = true});
  }
  return terms;
}

void AlphaFoldHeads::AddLosses(const at::Tensor& single, const at::Tensor& pair,
                               const Structure& structure, const ResidueRows& rows,
                               const MicroBatch& batch, Stage::Output& output) const {
  const Batch& tensors = batch.tensors;
  const at::ScalarType dtype = structure.single.scalar_type();
  const Conformation truth{tensors.at("query"), tensors.at("atoms").to(dtype),
                           tensors.at("atom_mask").to(dtype)};
  const bool clamps = !is_training() || RandomNumber({batch.seed, "unclamped", batch.step}) >=
                                            options_.unclamped_share;
  // This rank's share of each sample's loss.
  std::map<std::string, at::Tensor> losses = {
      {"backbone_fape", BackboneFape(structure, truth, rows, clamps)},
      {"side_chain_fape", SideChainFape(structure, truth, rows)},
      {"torsion", TorsionLoss(structure, truth, tensors.at("residue_mask"), rows)}};
  if (options_.violation_weight > 0 || !is_training()) {
    losses["violation"] =
        ViolationLoss(structure.conformation, truth.residues, rows) * HasStructure(tensors);
  }

  // `values` are of this rank's residues, and `mask` is of all.
  const auto mean = [&](const at::Tensor& values, const at::Tensor& mask) {
    return (values * rows.Own(mask)).flatten(1).sum(1) * IsWellResolved(tensors) /
           mask.flatten(1).sum(1).clamp_min(1);
  };
  const auto cross_entropy = [&](const at::Tensor& logits, const at::Tensor& bins) {
    return VocabParallelCrossEntropy(logits, bins, logits.size(-1), Group(), kernels_);
  };
  const at::Tensor points = rows.All(structure.backbone.translation.detach());
  const at::Tensor has_point = truth.mask.select(2, kAlphaCarbon);
  const LddtChecks checks =
      CheckDistances(points, truth.atoms.select(2, kAlphaCarbon), has_point, rows);
  const at::Tensor bins =  // A residue with no neighbours has a perfect score.
      (kPlddtBins * checks.passed / checks.made).nan_to_num(kPlddtBins).clamp_max(kPlddtBins - 1);
  losses["plddt"] =
      mean(cross_entropy(plddt_->forward(structure.single, rows), bins.to(at::kLong)), has_point);

  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor logits = resolved_->forward(single, rows.Of(single))
                                .to(dtype)
                                .gather(2, LookUp(tables.kind, rows.Own(truth.residues), points));
  losses["resolved"] = mean(at::softplus(logits * (1 - 2 * rows.Own(truth.mask))),
                            LookUp(tables.has_atom, truth.residues, points));

  if (aligned_error_) {
    const auto [frames, mask] = truth.Backbone();
    losses["aligned_error"] =
        mean(cross_entropy(aligned_error_->forward(pair, rows.pair()),
                           AlignedErrorBins(structure.backbone, points, frames, rows)),
             grid::PairMask(mask.gt(0)));
  }

  std::vector<at::Tensor> own;
  own.reserve(losses.size());
  for (const auto& [name, each] : losses) own.push_back(each.sum());
  const std::vector<at::Tensor> sums = rows.Sum(at::stack(own)).unbind();
  for (size_t i = 0; const auto& [name, each] : losses) output.loss_sums[name] = sums[i++];
  if (!is_training()) AddScores(points, truth, checks, rows, output);
}

at::Tensor AlphaFoldHeads::Predict(const at::Tensor& pair, const Structure& structure,
                                   const ResidueRows& rows, const at::Tensor& residue_mask) const {
  const auto& [residues, atoms, mask] = structure.conformation;
  const at::Tensor plddt = plddt_->forward(structure.single, rows).softmax(-1);
  std::vector<at::Tensor> parts = {
      at::where(mask.gt(0).unsqueeze(-1), atoms, structure.backbone.translation.unsqueeze(2))
          .flatten(2),
      plddt.matmul(BinCentres(plddt, 100.0 / kPlddtBins)).unsqueeze(-1)};
  if (aligned_error_) {
    const at::Tensor bins =
        aligned_error_->forward(pair, rows.pair()).softmax(-1, atoms.scalar_type());
    const at::Tensor errors = BinCentres(bins, kErrorBinWidth);
    const at::Tensor real = residue_mask.to(atoms.dtype()).unsqueeze(1);  // [batch, 1, R]
    const at::Tensor count = real.sum(2, /*keepdim=*/true);
    const at::Tensor scores = (1 + (errors / TmScale(count)).square()).reciprocal();
    const at::Tensor each = bins.flatten(1, 2).bmm(scores.mT()).view(bins.sizes().slice(0, 3));
    parts.push_back((each * real).sum(2, /*keepdim=*/true) / count * rows.Own(real.mT()));
    parts.push_back(bins.matmul(errors));
  }
  return rows.All(at::cat(parts, -1));
}

PredictedStructure PredictedStructure::Unpack(const at::Tensor& packed) {
  PredictedStructure structure{packed.narrow(1, 0, kPackedAtoms).unflatten(1, {kAtoms, 3}),
                               packed.select(1, kPackedAtoms)};
  if (packed.size(1) == kPackedAtoms + 1) return structure;
  // pTM is that of the best of the residues' frames.
  structure.tm_score = packed.select(1, kPackedAtoms + 1).max();
  structure.aligned_error = packed.slice(1, kPackedAtoms + 2);
  return structure;
}

}  // namespace tessera
