// Reads the coordinates of the residues of an alignment's query from an mmCIF or PDB file.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// For each residue, the position of its C-beta (C-alpha for glycine) in ångströms, or nullopt if
// that atom is not resolved.
using Positions = std::vector<std::optional<std::array<double, 3>>>;

// Uses the first model and conformer. `chain` is the author's chain name, and may be empty if there
// is only one protein chain. `query` is encoded like AlignedRow::residues. It is an error if the
// query is not the chain's sequence, apart from the ends and a few mutations.
absl::StatusOr<Positions> ReadPositions(const std::string& file, const std::string& chain,
                                        const std::string& query);

}  // namespace tessera
