#include "trainer/data/protein/synthetic.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <utility>

#include "models/alphafold/residues.h"
#include "models/evoformer/features.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

constexpr int64_t kLength = 32;
constexpr int64_t kChoices = 3;  // Possible residues in each column.

// Returns the `index`-th pseudo-random number in [0, count).
int64_t Draw(int64_t index, int64_t count, uint64_t seed) {
  return ShuffledSample(index * count, count, seed);
}

// Residues that face each other across the hairpin make the same choice, so they covary.
AlignedRow Sequence(int64_t number) {
  AlignedRow row;
  for (int64_t column = 0; column < kLength; ++column) {
    const int64_t choice =
        Draw(number * kLength + std::min(column, kLength - 1 - column), kChoices, /*seed=*/1);
    row.residues += static_cast<char>(
        ShuffledSample(column * kUnknownResidue + choice, kUnknownResidue, /*seed=*/2));
  }
  return row;
}

Positions Hairpin() {
  // In ångströms and radians, roughly as in an alpha helix.
  constexpr double kRadius = 3.3;
  constexpr double kRise = 1.5;
  constexpr double kTurn = 2 * std::numbers::pi / 3.6;
  constexpr double kSpacing = 10;
  Positions positions;
  for (int64_t i = 0; i < kLength; ++i) {
    const auto height = static_cast<double>(std::min(i, kLength - 1 - i));
    const double angle = kTurn * static_cast<double>(i);
    positions.push_back({{kRadius * std::cos(angle) + (2 * i < kLength ? 0 : kSpacing),
                          kRadius * std::sin(angle), kRise * height}});
  }
  return positions;
}

// The same shape with all its atoms, from ideal bonds and the torsion angles of two helices and a
// turn. `bend` is added to the turn's angles.
Chain HairpinOfAtoms(const std::string& residues, double bend) {
  constexpr double kDegree = std::numbers::pi / 180;
  constexpr auto kTurn =
      std::to_array<std::pair<double, double>>({{-90, 0}, {75, 20}, {-100, 150}, {-75, 150}});
  constexpr int64_t kTurnStart = 14;
  const auto point = [](double x, double y, double z) {
    return at::tensor({x, y, z}, at::kDouble);
  };
  std::vector<at::Tensor> atoms = {point(-1, 1, 0), point(0, 0, 0), point(1.5, 0, 0)};
  const auto extend = [&](double length, double angle, double torsion) {
    const at::Tensor* const last = &atoms.back();
    const double radius = length * std::sin(angle * kDegree);
    const at::Tensor local =
        point(-length * std::cos(angle * kDegree), radius * std::cos(torsion * kDegree),
              radius * std::sin(torsion * kDegree));
    atoms.push_back(
        Frames::At(*last, *last - last[-1], last[-2] - last[-1]).ToGlobal(local.unsqueeze(0))[0]);
  };
  const at::Tensor angles = at::full({kLength, kTorsions}, -65.0, at::kDouble);
  for (int64_t i = 0; i < kLength; ++i) {
    const bool turns = i >= kTurnStart && i - kTurnStart < std::ssize(kTurn);
    const auto [phi, psi] = turns ? kTurn.at(i - kTurnStart) : std::pair{-60.0, -45.0};
    extend(1.46, 122, 180);
    extend(1.525, 111, phi + (turns ? bend : 0));
    extend(1.33, 116, psi);
    angles[i][2] = psi;
    angles[i].slice(0, kTorsions - kChiAngles + 1).fill_(170);
  }
  // The first nitrogen is the third point that the chain started from.
  const std::vector<at::Tensor> backbone =
      at::stack(atoms).narrow(0, 2, 3 * kLength).view({kLength, 3, 3}).unbind(1);
  const at::Tensor kinds = at::tensor(std::vector<int64_t>(residues.begin(), residues.end()));
  const Conformation built = Conformation::FromTorsions(
      kinds, Frames::At(backbone[1], backbone[2] - backbone[1], backbone[0] - backbone[1]),
      at::stack({(angles * kDegree).sin(), (angles * kDegree).cos()}, -1));
  Chain chain{.residues = residues,
              .atoms = built.atoms.masked_fill(built.mask.eq(0).unsqueeze(-1), NAN),
              .resolution = 1};
  for (const at::Tensor& beta : built.BetaCarbons().values.unbind()) {
    chain.positions.push_back(
        {{beta[0].item<double>(), beta[1].item<double>(), beta[2].item<double>()}});
  }
  return chain;
}

// The template has another sequence and turn, and lacks the first residues.
Chain TemplateOfHairpin(int64_t number) {
  Chain chain = HairpinOfAtoms(Sequence(number).residues, 10 * static_cast<double>(number));
  chain.residues.replace(0, number, number, static_cast<char>(kGap));
  chain.atoms.narrow(0, 0, number).fill_(NAN);
  return chain;
}

}  // namespace

Proteins SyntheticProtein(bool held_out, const ReadOptions& options) {
  constexpr int64_t kSequences = 512;
  const int64_t templates = options.templates ? 4 : 0;
  const auto make = [=] {
    const AlignedRow query = Sequence(0);
    Protein protein{
        {query},
        options.all_atoms ? HairpinOfAtoms(query.residues, 0) : Chain{query.residues, Hairpin()}};
    for (int64_t i = 1; i <= templates; ++i) protein.templates.push_back(TemplateOfHairpin(i));
    for (int64_t i = 1; i < kSequences; ++i) {
      protein.alignment.push_back(Sequence(i + (held_out ? kSequences : 0)));
    }
    return protein;
  };
  return {.readers = {make},
          .description = "a made-up protein",
          .has_structures = true,
          .may_have_relatives = true,
          .max_templates = templates};
}

}  // namespace tessera
