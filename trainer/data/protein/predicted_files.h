// Writes a predicted structure, and its predicted aligned error (PAE).
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "models/alphafold/features.h"

namespace tessera {

// Whether the name ends with a suffix of mmCIF or PDB, in any case.
bool IsStructureFile(const std::filesystem::path& file);

// It is an error if writing `file` would replace a file that these functions have not written.
absl::Status CheckMayWrite(const std::filesystem::path& file);

// Writes chain A, as mmCIF or PDB by the suffix, with the pLDDT as each atom's B-factor. `query` is
// encoded like AlignedRow::residues. An unknown residue has only its C-alpha.
absl::Status WriteStructure(const std::filesystem::path& file, const std::string& query,
                            const PredictedStructure& structure);

// Writes the JSON of the AlphaFold Protein Structure Database, and adds the pTM.
absl::Status WriteAlignedError(const std::filesystem::path& file,
                               const PredictedStructure& structure);

}  // namespace tessera
