// Reads multiple sequence alignments (MSAs), keeping one column for each residue of the query.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct AlignedRow {
  std::string residues;  // One byte for each column: an index into kResidueLetters.
  // For each column, how many inserted residues were dropped just before it, capped at 255.
  std::vector<uint8_t> deletions;
};

using Alignment = std::vector<AlignedRow>;  // The query comes first.

// Returns the index in kResidueLetters of an upper-case letter or '-', and otherwise nullopt. B is
// read as D, Z as E, U as C, and J and O as X.
std::optional<uint8_t> ResidueOf(char letter);

// Reads an A3M or Stockholm file, detecting the format by content. The result has a query of at
// least one column.
absl::StatusOr<Alignment> ReadAlignment(const std::string& file);

// Concatenates the alignments in `files`, which must have the same query, and drops duplicate rows.
absl::StatusOr<Alignment> ReadMerged(const std::vector<std::string>& files);

}  // namespace tessera
