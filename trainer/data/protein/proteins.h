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
  Chain structure;               // Empty if it has none.
  std::vector<Chain> templates;  // The best first.
  bool is_skipped = false;       // If true, it stands in for a protein, and has no targets.
};

struct Proteins {
  std::vector<std::function<absl::StatusOr<Protein>()>> readers;
  std::string description;
  bool has_structures = false;
  bool may_have_relatives = false;  // Whether an MSA may have rows besides the query.
  int64_t max_templates = 0;        // The most that one protein has.
  // Covers the names of the alignments that manifests list, and the proteins that are read at once.
  uint32_t checksum = 0;
  std::vector<FileSet> files;  // One set for each reader, or empty if the readers use no files.
  // For each reader of files: the manifest's "name" with _ for /, or else its first alignment's
  // path.
  std::vector<std::string> names;
};

// Each file is an alignment, or a manifest in JSON Lines as docs/proteins.md describes. For
// training, the first protein of all, and of each manifest, is read at once, to find mistakes
// early.
absl::StatusOr<Proteins> OpenProteins(const std::vector<std::string>& files,
                                      const ReadOptions& options = {});

// Returns the paths of the alignments that the manifests among `files` list. Ignores read errors.
std::vector<std::string> ListedAlignments(const std::vector<std::string>& files);

}  // namespace tessera
