// Builds the tables of residues.h from the numbers in amino_acids.h.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "models/alphafold/amino_acids.h"
#include "models/alphafold/residues.h"
#include "models/evoformer/features.h"

namespace tessera {
namespace {

using Words = std::vector<std::string>;

// In the order of the logits of the head that predicts which atoms are resolved.
constexpr std::string_view kKindNames =
    "N CA C CB O CG CG1 CG2 OG OG1 SG CD CD1 CD2 ND1 ND2 OD1 OD2 SD CE CE1 CE2 CE3 NE NE1 NE2 OE1 "
    "OE2 CH2 NH1 NH2 OH CZ CZ2 CZ3 NZ OXT";

Words WordsOf(std::string_view text) { return absl::StrSplit(text, ' ', absl::SkipEmpty()); }

std::vector<Words> EntriesOf(std::string_view list) {
  std::vector<Words> entries;
  for (const std::string_view entry : absl::StrSplit(list, ',', absl::SkipEmpty())) {
    entries.push_back(WordsOf(entry));
  }
  return entries;
}

double NumberOf(const std::string& word) {
  double number = 0;
  TORCH_CHECK(absl::SimpleAtod(word, &number), word, " is no number");
  return number;
}

int64_t IndexOf(const Words& names, const std::string& name) {
  return std::ranges::find(names, name) - names.begin();
}

double RadiusOf(const std::string& atom) {
  if (atom[0] == 'C') return 1.7;
  if (atom[0] == 'N') return 1.55;
  return atom[0] == 'O' ? 1.52 : 1.8;
}

void AddAtoms(int64_t residue, const ResidueTables& tables) {
  auto position = tables.position.accessor<double, 3>()[residue];
  for (int64_t i = 0; const Words& atom : EntriesOf(kAminoAcids[residue].atoms)) {
    tables.has_atom[residue][i] = 1;
    tables.kind[residue][i] = IndexOf(WordsOf(kKindNames), atom[0]);
    tables.radius[residue][i] = RadiusOf(atom[0]);
    tables.group[residue][i] = NumberOf(atom[1]);
    for (int axis = 0; axis < 3; ++axis) position[i][axis] = NumberOf(atom[2 + axis]);
    ++i;
  }
  for (int64_t i = 0; const Words& pair : EntriesOf(kAminoAcids[residue].swaps)) {
    for (const auto& [atom, partner] : {std::pair{pair[0], pair[1]}, {pair[1], pair[0]}}) {
      const int64_t own = IndexOf(AtomNames(residue), atom);
      tables.swapped[residue][own] = IndexOf(AtomNames(residue), partner);
      tables.ambiguous[residue][i++] = own;
    }
  }
}

void AddGroups(int64_t residue, const ResidueTables& tables) {
  const at::Tensor position = tables.position[residue];
  const auto add = [&](int64_t group, const std::vector<int64_t>& axis_atoms, const Frames& frame) {
    tables.has_group[residue][group] = 1;
    tables.axis_atoms[residue][group] = at::tensor(axis_atoms);
    tables.at_zero.rotation[residue][group] = frame.rotation;
    tables.at_zero.translation[residue][group] = frame.translation;
  };
  add(0, {kCarbon, kAlphaCarbon, kNitrogen}, Frames::Identity({}, position.options()));
  add(1, {kAlphaCarbon, kCarbon, kOxygen},
      Frames::At(position[kCarbon], position[kCarbon], -position[kNitrogen]));

  std::vector<int64_t> chain;
  for (const std::string& atom : WordsOf(kAminoAcids[residue].chi_chain)) {
    chain.push_back(IndexOf(AtomNames(residue), atom));
  }
  for (int64_t chi = 0; chi + 4 <= std::ssize(chain); ++chi) {
    const std::vector<int64_t> four(chain.begin() + chi, chain.begin() + chi + 4);
    tables.has_chi[residue][chi] = 1;
    tables.chi_atoms[residue][chi] = at::tensor(four);
    const bool is_last = chi + 4 == std::ssize(chain);
    if (is_last && !kAminoAcids[residue].swaps.empty()) tables.chi_sign[residue][chi] = -1;
    // The axis starts at the origin of the frame before. At an angle of 0, the new y axis is on the
    // side of the atom before that.
    const at::Tensor end = position[four[2]];
    add(2 + chi, {four[1], four[2], four[3]},
        Frames::At(end, end,
                   chi == 0 ? position[kNitrogen] : at::tensor({-1.0, 0.0, 0.0}, end.options())));
  }
}

// Atoms that are one or two bonds apart keep their known distance, and the others must not clash.
void AddDistanceBounds(int64_t residue, const ResidueTables& tables) {
  struct Spread {
    double mean;
    double deviation;
  };
  const Words& names = AtomNames(residue);
  const at::Tensor has = tables.has_atom[residue];
  const at::Tensor radius = tables.radius[residue];
  const at::Tensor pairs = has.outer(has).fill_diagonal_(0);
  tables.shortest[residue] = (radius.unsqueeze(1) + radius - kAllowedOverlap) * pairs;
  const auto bound = [&](const std::string& first, const std::string& second, Spread length) {
    for (const auto& [a, b] : {std::pair{first, second}, {second, first}}) {
      const auto at = [&](const at::Tensor& table) -> double& {
        return table.accessor<double, 3>()[residue][IndexOf(names, a)][IndexOf(names, b)];
      };
      at(tables.shortest) = length.mean - kAllowedDeviations * length.deviation;
      at(tables.longest) = length.mean + kAllowedDeviations * length.deviation;
    }
  };
  std::map<std::pair<std::string, std::string>, Spread> bonds;
  for (const Words& bond : EntriesOf(kAminoAcids[residue].bonds)) {
    const Spread length{NumberOf(bond[2]), NumberOf(bond[3])};
    bonds[{bond[0], bond[1]}] = bonds[{bond[1], bond[0]}] = length;
    bound(bond[0], bond[1], length);
  }
  constexpr double kDegree = std::numbers::pi / 180;
  for (const Words& corner : EntriesOf(kAminoAcids[residue].angles)) {
    // The law of cosines, and the first-order error of its result.
    const Spread a = bonds.at({corner[0], corner[1]});
    const Spread b = bonds.at({corner[1], corner[2]});
    const Spread angle{NumberOf(corner[3]) * kDegree, NumberOf(corner[4]) * kDegree};
    const double cosine = std::cos(angle.mean);
    const double length =
        std::sqrt(a.mean * a.mean + b.mean * b.mean - 2 * a.mean * b.mean * cosine);
    const double error = std::hypot(a.mean * b.mean * std::sin(angle.mean) * angle.deviation,
                                    (a.mean - b.mean * cosine) * a.deviation,
                                    (b.mean - a.mean * cosine) * b.deviation);
    bound(corner[0], corner[2], {length, error / length});
  }
}

ResidueTables BuildTables() {
  constexpr auto kRows = static_cast<int64_t>(kResidueLetters.size());
  const auto filled = [&](std::vector<int64_t> shape, double value, at::ScalarType dtype) {
    shape.insert(shape.begin(), kRows);
    return at::full(shape, value, dtype);
  };
  ResidueTables tables{.has_atom = filled({kAtoms}, 0, at::kDouble),
                       .kind = filled({kAtoms}, 0, at::kLong),
                       .radius = filled({kAtoms}, 0, at::kDouble),
                       .group = filled({kAtoms}, 0, at::kLong),
                       .position = filled({kAtoms, 3}, 0, at::kDouble),
                       .shortest = filled({kAtoms, kAtoms}, 0, at::kDouble),
                       .longest = filled({kAtoms, kAtoms}, 1e10, at::kDouble),
                       .swapped = at::arange(kAtoms).repeat({kRows, 1}),
                       .ambiguous = filled({kSwappedAtoms}, 0, at::kLong),
                       .has_group = filled({kRigidGroups}, 0, at::kDouble),
                       .axis_atoms = filled({kRigidGroups, 3}, 0, at::kLong),
                       .at_zero = Frames::Identity({kRows, kRigidGroups}, at::kDouble),
                       .has_chi = filled({kChiAngles}, 0, at::kDouble),
                       .chi_atoms = filled({kChiAngles, 4}, 0, at::kLong),
                       .chi_sign = filled({kChiAngles}, 1, at::kDouble)};
  for (int64_t residue = 0; residue < std::ssize(kAminoAcids); ++residue) {
    AddAtoms(residue, tables);
    AddGroups(residue, tables);
    AddDistanceBounds(residue, tables);
  }
  return tables;
}

}  // namespace

const std::vector<std::string>& AtomNames(int64_t residue) {
  static const absl::NoDestructor all([] {
    std::vector<Words> names(kAminoAcids.size());
    for (size_t i = 0; i < names.size(); ++i) {
      for (const Words& atom : EntriesOf(kAminoAcids[i].atoms)) names[i].push_back(atom[0]);
    }
    return names;
  }());
  return (*all)[std::cmp_less(residue, kUnknownResidue) ? residue : 0];
}

const ResidueTables& ResidueTables::Get() {
  static const absl::NoDestructor tables(BuildTables());
  return *tables;
}

}  // namespace tessera
