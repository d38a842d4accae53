// The `predict` command for AlphaFold: from alignments to files of structures.
#pragma once

#include "absl/status/status.h"
#include "models/alphafold/options.h"
#include "trainer/registry.h"

namespace tessera {

// All ranks work on one protein at a time. A protein that fails does not stop the others, and the
// result is then an error. A collective.
absl::Status PredictStructures(const AlphaFoldOptions& options, const PredictRequest& request);

}  // namespace tessera
