#include "trainer/data/protein/synthetic.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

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
  AlignedRow row{.deletions = std::vector<uint8_t>(kLength)};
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

}  // namespace

Proteins SyntheticProtein(bool held_out) {
  constexpr int64_t kSequences = 512;
  const auto make = [held_out] {
    Protein protein{{Sequence(0)}, Hairpin()};
    for (int64_t i = 1; i < kSequences; ++i) {
      protein.alignment.push_back(Sequence(i + (held_out ? kSequences : 0)));
    }
    return protein;
  };
  return {.readers = {make},
          .description = "a made-up protein",
          .has_structures = true,
          .may_have_relatives = true};
}

}  // namespace tessera
