// Where the residues of an alignment's query lie, from an mmCIF or PDB file.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// For each residue its C-beta, or glycine's C-alpha, in ångströms. Nothing if that is not resolved.
using Positions = std::vector<std::optional<std::array<double, 3>>>;

// It takes the first model and conformer. `chain` is the author's name, and may be empty if there
// is one protein chain. `query` is as AlignedRow has it; it is an error if that is not the chain's
// sequence, give or take ends and a few mutations.
absl::StatusOr<Positions> ReadPositions(const std::string& file, const std::string& chain,
                                        const std::string& query);

}  // namespace tessera
