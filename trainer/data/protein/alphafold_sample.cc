// AlphaFold2's features, from sections 1.2.6 to 1.2.9 of its supplement. Sequences are masked and
// clustered over their whole length, and cropped afterwards.
#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/evoformer/features.h"
#include "trainer/data/protein/samples.h"

namespace tessera {
namespace {

using Profile = std::vector<std::array<double, kGap + 1>>;  // Each column's shares of residues.

Profile ProfileOf(const Alignment& alignment) {
  Profile profile(alignment[0].residues.size());
  const double share = 1 / static_cast<double>(alignment.size());
  for (const AlignedRow& row : alignment) {
    for (size_t j = 0; j < profile.size(); ++j) profile[j][row.residues[j]] += share;
  }
  return profile;
}

// The query, and then the rows that no block deletes.
std::vector<int64_t> KeptRows(const AlphaFoldDraws::Pass& draws, int64_t rows) {
  constexpr double kBlockShare = 0.3;
  const auto length = static_cast<int64_t>(static_cast<double>(rows) * kBlockShare);
  std::vector<int64_t> kept = {0};
  for (const int64_t row : draws.order) {
    const auto deletes = [&](int64_t start) { return row >= start && row < start + length; };
    if (std::ranges::none_of(draws.deleted_blocks, deletes)) kept.push_back(row);
  }
  return kept;
}

// A masked residue becomes any amino acid, a draw from its column's profile, or itself, each with a
// probability of 0.1, and otherwise the mask.
char Replacement(char residue, const Profile::value_type& column, double uniform) {
  constexpr double kChance = 0.1;
  for (uint8_t other = 0; other < kHiddenResidue; ++other) {
    uniform -= kChance * ((other < kUnknownResidue ? 1.0 / kUnknownResidue : 0) + column[other] +
                          (other == static_cast<uint8_t>(residue) ? 1 : 0));
    if (uniform < 0) return static_cast<char>(other);
  }
  return kHiddenResidue;
}

// The first of the centres that agree with `row` in the most columns. Gaps never agree.
size_t NearestCentre(const std::vector<std::string>& centres, const std::string& row) {
  size_t nearest = 0;
  int most = -1;
  for (size_t i = 0; i < centres.size(); ++i) {
    const char* const centre = centres[i].data();
    int agreement = 0;
    for (size_t j = 0; j < row.size(); ++j) {
      agreement += static_cast<int>(centre[j] == row[j]) & static_cast<int>(centre[j] < kGap);
    }
    if (agreement > most) nearest = i;
    most = std::max(most, agreement);
  }
  return nearest;
}

class PassFiller {
 public:
  PassFiller(const Alignment& alignment, Range crop, const Batch& sample, int64_t pass)
      : alignment_(alignment), crop_(crop), sample_(sample), pass_(pass) {}

  // Returns the centres as the model sees them, masked and over their whole length.
  std::vector<std::string> FillCentres(std::span<const int64_t> rows, const Profile& profile,
                                       const AlphaFoldDraws::Pass& draws, double fraction) const {
    const auto masking = draws.masking.accessor<float, 2>();
    const auto replacement = draws.replacement.accessor<float, 2>();
    auto targets = Rows<int64_t>("msa_targets");
    std::vector<std::string> centres;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const AlignedRow& row = alignment_[rows[i]];
      std::string& shown = centres.emplace_back(row.residues);
      for (int64_t j = 0; j < std::ssize(shown); ++j) {
        if (masking[i][j] >= fraction) continue;
        shown[j] = Replacement(row.residues[j], profile[j], replacement[i][j]);
        if (j >= crop_.begin && j < crop_.end)
          targets[i][j - crop_.begin] = static_cast<uint8_t>(row.residues[j]);
      }
      FillRow<int64_t, int64_t>(i, shown, row, "msa", "deletions", "msa_mask");
    }
    return centres;
  }

  // Each of `rows` joins the nearest centre, and the first of them are those centres.
  void FillClusters(const std::vector<std::string>& centres, std::span<const int64_t> rows) const {
    const at::Tensor profile = sample_.at("cluster_profile")[pass_];
    const at::Tensor mean_deletions = sample_.at("cluster_deletions")[pass_];
    auto counts = profile.accessor<float, 3>();
    auto deletions = mean_deletions.accessor<float, 2>();
    for (size_t i = 0; i < rows.size(); ++i) {
      const AlignedRow& row = alignment_[rows[i]];
      const bool is_centre = i < centres.size();
      const auto cluster =
          static_cast<int64_t>(is_centre ? i : NearestCentre(centres, row.residues));
      const std::string& residues = is_centre ? centres[i] : row.residues;
      for (int64_t j = 0; j < crop_.size(); ++j) ++counts[cluster][j][residues[crop_.begin + j]];
      for (const auto [column, length] : row.insertions) {
        if (std::cmp_less(column, crop_.begin) || std::cmp_greater_equal(column, crop_.end))
          continue;
        deletions[cluster][column - crop_.begin] += static_cast<float>(length);
      }
    }
    const at::Tensor sizes = profile.sum(-1) + 1e-6;
    profile.div_(sizes.unsqueeze(-1));
    mean_deletions.div_(sizes);
  }

  void FillExtra(std::span<const int64_t> rows) const {
    for (int64_t i = 0; i < std::min(std::ssize(rows), sample_.at("extra_msa").size(1)); ++i) {
      const AlignedRow& row = alignment_[rows[i]];
      FillRow<uint8_t, int32_t>(i, row.residues, row, "extra_msa", "extra_deletions", "extra_mask");
    }
  }

 private:
  template <typename T>
  at::TensorAccessor<T, 2> Rows(const char* name) const {
    return sample_.at(name).accessor<T, 3>()[pass_];
  }

  template <typename Residue, typename Count>
  void FillRow(int64_t i, const std::string& shown, const AlignedRow& row, const char* residues,
               const char* deletions, const char* mask) const {
    const std::vector<uint32_t> counts = row.Deletions();
    std::copy_n(shown.begin() + crop_.begin, crop_.size(), Rows<Residue>(residues)[i].data());
    std::copy_n(counts.begin() + crop_.begin, crop_.size(), Rows<Count>(deletions)[i].data());
    std::fill_n(Rows<bool>(mask)[i].data(), crop_.size(), true);
  }

  const Alignment& alignment_;
  Range crop_;
  const Batch& sample_;
  int64_t pass_;
};

void FillResidues(const std::string& residues, Range crop, const at::Tensor& target) {
  std::copy_n(residues.begin() + crop.begin, crop.size(), target.data_ptr<int64_t>());
}

// The atoms are centred, as float32 would lose digits far from the origin.
void FillAtoms(const Chain& chain, Range crop, const at::Tensor& atoms, const at::Tensor& mask) {
  const at::Tensor some = chain.atoms.slice(0, crop.begin, crop.end);
  mask.narrow(0, 0, crop.size()).copy_(~some.select(-1, 0).isnan());
  atoms.narrow(0, 0, crop.size()).copy_((some - some.flatten(0, 1).nanmean(0)).nan_to_num());
}

}  // namespace

void FillAlphaFoldSample(const Protein& protein, const AlphaFoldDraws& draws,
                         const SampleOptions& options, const Batch& sample) {
  const Alignment& alignment = protein.alignment;
  const std::string& query = alignment[0].residues;
  const Range crop{draws.crop_start,
                   draws.crop_start + std::min(std::ssize(query), options.residues)};
  FillResidues(query, crop, sample.at("query"));
  sample.at("residue_mask").narrow(0, 0, crop.size()).fill_(true);

  const Profile profile = ProfileOf(alignment);
  for (int64_t pass = 0; pass < std::ssize(draws.passes); ++pass) {
    const std::vector<int64_t> kept = KeptRows(draws.passes[pass], std::ssize(alignment));
    const size_t centres = std::min(std::ssize(kept), options.sequences);
    const PassFiller filler(alignment, crop, sample, pass);
    filler.FillClusters(filler.FillCentres(std::span(kept).first(centres), profile,
                                           draws.passes[pass], options.hidden_fraction),
                        kept);
    filler.FillExtra(std::span(kept).subspan(centres));
  }

  for (int64_t i = 0; i < std::ssize(draws.templates); ++i) {
    const Chain& chain = protein.templates[draws.templates[i]];
    sample.at("template_mask")[i].fill_(true);
    FillResidues(chain.residues, crop, sample.at("template_residues")[i]);
    FillAtoms(chain, crop, sample.at("template_atoms")[i], sample.at("template_atom_mask")[i]);
  }

  if (protein.structure.empty() || !sample.contains("atoms")) return;
  FillAtoms(protein.structure, crop, sample.at("atoms"), sample.at("atom_mask"));
  FillDistanceBins(protein.structure.positions, crop, sample.at("distance_bins"));
  sample.at("resolution").fill_(protein.structure.resolution);
}

}  // namespace tessera
