// A data set of proteins, each of which is read only on demand.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/data_file.h"
#include "trainer/data/protein/alignment.h"
#include "trainer/data/protein/structure.h"

namespace tessera {

struct Protein {
  Alignment alignment;
  Positions positions;  // Empty if it has no structure.
};

struct Proteins {
  std::vector<std::function<absl::StatusOr<Protein>()>> readers;
  std::string description;
  bool has_structures = false;
  bool may_have_relatives = false;  // Whether an MSA may have rows besides the query.
  // Covers each file's first protein, and the names of the alignments that manifests list.
  uint32_t checksum = 0;
  std::vector<FileSet> files;  // One set for each reader, or empty if the readers use no files.
};

// Each file is an alignment, or a manifest in JSON Lines as docs/evoformer.md describes. The first
// protein of each file is read at once, to find mistakes early.
absl::StatusOr<Proteins> OpenProteins(const std::vector<std::string>& files);

// Returns the paths of the alignments that the manifests among `files` list. Ignores read errors.
std::vector<std::string> ListedAlignments(const std::vector<std::string>& files);

}  // namespace tessera
