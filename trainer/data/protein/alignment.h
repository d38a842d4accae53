// A multiple sequence alignment, with one column for each residue of its query.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct AlignedRow {
  std::string residues;  // Places in kResidueLetters, as bytes.
  // For each column, the residues that were dropped just before it, up to 255.
  std::vector<uint8_t> deletions;
};

using Alignment = std::vector<AlignedRow>;  // The query comes first.

// The place in kResidueLetters of an upper-case letter or '-'. B is D, Z is E, U is C, and J and O
// are X.
std::optional<uint8_t> ResidueOf(char letter);

// A3M or Stockholm, which it tells by their content. It has a query of at least one column.
absl::StatusOr<Alignment> ReadAlignment(const std::string& file);

// The rows of files that have the same query, each sequence just once.
absl::StatusOr<Alignment> ReadMerged(const std::vector<std::string>& files);

}  // namespace tessera
