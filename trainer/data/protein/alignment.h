// Reads multiple sequence alignments (MSAs), keeping one column for each residue of the query.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct AlignedRow {
  // Residues that the query lacks, and that were dropped just before `column`.
  struct Insertion {
    uint32_t column;
    uint32_t length;
  };

  // For each column, how many residues were dropped just before it.
  std::vector<uint32_t> Deletions() const;
  // The same, capped at 255, as an Evoformer takes them.
  std::vector<uint8_t> CappedDeletions() const;

  std::string residues;  // One byte for each column: an index into kResidueLetters.
  std::vector<Insertion> insertions;
};

using Alignment = std::vector<AlignedRow>;  // The query comes first.

// How protein files are read.
struct ReadOptions {
  // alignments.reader_version of configs/config.proto.
  int64_t version = 2;
  bool all_atoms = false;  // Whether to read a structure's atoms besides C-beta.
  bool templates = false;  // Whether to read templates.
  // If true, no true structure is read, and a file whose query may not be what the user means to
  // fold is an error.
  bool is_for_prediction = false;
};

// Returns the index in kResidueLetters of an upper-case letter or '-', and otherwise nullopt. B is
// read as D, Z as E, U as C, and J and O as X.
std::optional<uint8_t> ResidueOf(char letter);

// Reads an A3M, aligned FASTA, Stockholm or Clustal file, detecting the format by content. The
// result has a query of at least one column.
absl::StatusOr<Alignment> ReadAlignment(const std::string& file, const ReadOptions& options = {});

// Concatenates the alignments in `files`, which must have the same query, and drops duplicate rows.
absl::StatusOr<Alignment> ReadMerged(const std::vector<std::string>& files,
                                     const ReadOptions& options = {});

}  // namespace tessera
