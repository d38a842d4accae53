// The proteins of a data set, each of which is read only when it is wanted.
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
  bool may_have_relatives = false;  // Sequences beside the query.
  uint32_t checksum =
      0;  // Of each file's first protein, and of the alignments that manifests list.
  std::vector<FileSet> files;  // Of each reader, unless they read none.
};

// Each file is an alignment, or a manifest in JSON Lines as docs/evoformer.md describes. To find
// mistakes early, it reads the first protein of each.
absl::StatusOr<Proteins> OpenProteins(const std::vector<std::string>& files);

// The alignments that the manifests among these files list, as far as they can be read.
std::vector<std::string> ListedAlignments(const std::vector<std::string>& files);

}  // namespace tessera
