#include "trainer/data/protein/samples.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "autograd/random.h"
#include "models/alphafold/residues.h"
#include "models/evoformer/features.h"
#include "models/layers/loss.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

// The random choices of the sample at `position`.
struct Choices {
  // Returns element `place` of a random permutation of [0, count), which is specific to `purpose`.
  int64_t Permuted(int64_t place, int64_t count, uint64_t purpose) const {
    return ShuffledSample(position * count + place, count, seed ^ (purpose << 56));
  }

  int64_t CropStart(const Protein& protein, int64_t residues) const {
    const int64_t spare = std::ssize(protein.alignment[0].residues) - residues;
    return Permuted(0, std::max<int64_t>(spare, 0) + 1, /*purpose=*/1);
  }

  at::Tensor Uniform(const std::string& name, const std::vector<int64_t>& shape) const {
    const Box all = Sharding(shape).LocalBox();
    return RandomUniform({seed, name, static_cast<uint64_t>(position)}, all, {0, all.Numel()})
        .view(shape);
  }

  uint64_t seed;
  int64_t position;
};

void FillEvoformerSample(const Protein& protein, Choices choices, const SampleOptions& options,
                         const Batch& sample) {
  const Alignment& alignment = protein.alignment;
  const int64_t width = std::min(std::ssize(alignment[0].residues), options.residues);
  const int64_t start = choices.CropStart(protein, options.residues);
  const at::Tensor chances =
      choices.Uniform("hidden residues", {options.sequences, options.residues});

  auto* const msa = sample.at("msa").data_ptr<int64_t>();
  auto* const deletions = sample.at("deletions").data_ptr<int64_t>();
  auto* const mask = sample.at("msa_mask").data_ptr<bool>();
  auto* const targets = sample.at("msa_targets").data_ptr<int64_t>();
  for (int64_t i = 0; i < std::min(std::ssize(alignment), options.sequences); ++i) {
    const AlignedRow& row =
        alignment[i == 0 ? 0
                         : 1 + choices.Permuted(i - 1, std::ssize(alignment) - 1, /*purpose=*/2)];
    const std::vector<uint8_t> counts = row.CappedDeletions();
    for (int64_t j = 0; j < width; ++j) {
      const int64_t cell = i * options.residues + j;
      const bool hidden = i > 0 && chances.data_ptr<float>()[cell] < options.hidden_fraction;
      const auto residue = static_cast<uint8_t>(row.residues[start + j]);
      mask[cell] = true;
      msa[cell] = hidden ? kHiddenResidue : residue;
      if (hidden) {
        targets[cell] = residue;
      } else {
        deletions[cell] = counts[start + j];
      }
    }
  }
  if (!protein.structure.empty()) {
    FillDistanceBins(protein.structure.positions, {start, start + width},
                     sample.at("distance_bins"));
  }
}

}  // namespace

Batch BlankBatch(int64_t samples, const SampleOptions& options) {
  const int64_t residues = options.residues;
  Batch batch;
  const auto add = [&](const char* name, std::vector<int64_t> shape, at::ScalarType dtype,
                       int64_t value = 0) {
    shape.insert(shape.begin(), samples);
    batch[name] = at::full(shape, value, dtype);
  };
  std::vector<int64_t> msa = {options.sequences, residues};
  if (options.alphafold) msa.insert(msa.begin(), options.alphafold->passes);
  add("msa", msa, at::kLong, kGap);
  add("deletions", msa, at::kLong);
  add("msa_mask", msa, at::kBool);
  add("msa_targets", msa, at::kLong, kIgnoredTarget);
  const bool has_targets = !options.alphafold || options.alphafold->has_targets;
  if (has_targets) add("distance_bins", {residues, residues}, at::kLong, kIgnoredTarget);
  if (!options.alphafold) return batch;

  const int64_t passes = options.alphafold->passes;
  const int64_t templates = options.alphafold->templates;
  const std::vector<int64_t> extra = {passes, options.alphafold->extra_sequences, residues};
  add("query", {residues}, at::kLong, kUnknownResidue);
  add("residue_mask", {residues}, at::kBool);
  add("cluster_profile", {passes, options.sequences, residues, kMsaClasses}, at::kFloat);
  add("cluster_deletions", msa, at::kFloat);
  add("extra_msa", extra, at::kByte, kGap);
  add("extra_deletions", extra, at::kInt);
  add("extra_mask", extra, at::kBool);
  add("template_mask", {templates}, at::kBool);
  add("template_residues", {templates, residues}, at::kLong, kGap);
  add("template_atoms", {templates, residues, kAtoms, 3}, at::kDouble);
  add("template_atom_mask", {templates, residues, kAtoms}, at::kBool);
  if (!has_targets) return batch;
  add("atoms", {residues, kAtoms, 3}, at::kDouble);
  add("atom_mask", {residues, kAtoms}, at::kBool);
  add("resolution", {}, at::kDouble);
  return batch;
}

Batch SampleOf(const Batch& batch, int64_t index) {
  Batch sample;
  for (const auto& [name, tensor] : batch) sample[name] = tensor[index];
  return sample;
}

void FillSample(const Protein& protein, int64_t position, const SampleOptions& options,
                const Batch& sample) {
  if (!options.alphafold)
    return FillEvoformerSample(protein, {options.seed, position}, options, sample);
  if (protein.is_skipped) return;
  FillAlphaFoldSample(protein, AlphaFoldDraws::Of(protein, position, options), options, sample);
}

AlphaFoldDraws AlphaFoldDraws::Of(const Protein& protein, int64_t position,
                                  const SampleOptions& options) {
  const AlphaFoldSampleOptions& own = options.alphafold.value();
  const Choices choices{options.seed, position};
  const int64_t rows = std::ssize(protein.alignment);
  AlphaFoldDraws draws{choices.CropStart(protein, options.residues)};

  // Training takes from none to all of the templates, as far as they fit.
  const int64_t templates = std::ssize(protein.templates);
  const int64_t count =
      own.draws_templates ? choices.Permuted(0, templates + 1, /*purpose=*/3) : templates;
  for (int64_t i = 0; i < std::min(count, own.templates); ++i) {
    draws.templates.push_back(own.draws_templates ? choices.Permuted(i, templates, /*purpose=*/4)
                                                  : i);
  }

  constexpr uint64_t kFirstPass = 5;
  const std::vector<int64_t> centres = {std::min(options.sequences, rows),
                                        std::ssize(protein.alignment[0].residues)};
  for (int64_t number = 0; number < own.passes; ++number) {
    const auto uniform = [&](const char* name, const std::vector<int64_t>& shape) {
      return choices.Uniform(absl::StrCat(name, " in pass ", number), shape);
    };
    Pass& pass = draws.passes.emplace_back(Pass{.masking = uniform("masking", centres),
                                                .replacement = uniform("replacement", centres)});
    for (const at::Tensor& start : uniform("deleted blocks", {own.deleted_blocks}).unbind()) {
      pass.deleted_blocks.push_back(
          static_cast<int64_t>(start.item<double>() * static_cast<double>(rows)));
    }
    for (int64_t i = 0; i + 1 < rows; ++i) {
      pass.order.push_back(1 + choices.Permuted(i, rows - 1, kFirstPass + number));
    }
  }
  return draws;
}

void FillDistanceBins(const Positions& positions, Range crop, const at::Tensor& target) {
  auto bins = target.accessor<int64_t, 2>();
  for (int64_t i = 0; i < crop.size(); ++i) {
    for (int64_t j = 0; j < crop.size(); ++j) {
      const auto& a = positions[crop.begin + i];
      const auto& b = positions[crop.begin + j];
      if (!a || !b) continue;
      const double distance = std::hypot((*a)[0] - (*b)[0], (*a)[1] - (*b)[1], (*a)[2] - (*b)[2]);
      bins[i][j] = static_cast<int64_t>(
          std::clamp<double>(std::ceil((distance - kFirstEdge) / kBinWidth), 0, kDistanceBins - 1));
    }
  }
}

}  // namespace tessera
