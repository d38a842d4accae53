// Reads the coordinates of the residues of an alignment's query from an mmCIF or PDB file.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/protein/alignment.h"

namespace tessera {

// For each residue, the position of its C-beta (C-alpha for glycine) in ångströms, or nullopt if
// that atom is not resolved.
using Positions = std::vector<std::optional<std::array<double, 3>>>;

// A chain of a structure, with one entry for each column of an alignment.
struct Chain {
  bool empty() const { return positions.empty(); }

  std::string residues;  // As in AlignedRow.
  Positions positions;
  // With ReadOptions::all_atoms: [columns, 14, 3] in float64, as models/alphafold/residues.h orders
  // them, and NaN for an atom that is not resolved.
  at::Tensor atoms;
  double resolution = 0;  // In ångströms, or 0 if the file gives none.
};

struct ChainInFile {
  std::string file;
  std::string chain;  // The author's name for it. It may be empty if there is one protein chain.
};

// Uses the first model and conformer. `query` is encoded like AlignedRow::residues. It is an error
// if the query is not the chain's sequence, apart from the ends and a few mutations.
absl::StatusOr<Chain> ReadChain(const ChainInFile& source, const std::string& query,
                                const ReadOptions& options = {});

// Reads all atoms of a related protein. `aligned` is its row in an A3M file of the query. If that
// is empty, the two sequences are aligned here.
absl::StatusOr<Chain> ReadTemplate(const ChainInFile& source, const std::string& query,
                                   const std::string& aligned);

}  // namespace tessera
