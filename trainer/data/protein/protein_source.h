// Batches for the Evoformer, as models/evoformer/features.h describes them.
//
// A sample is one protein's query and a random subset of its other MSA rows, randomly cropped, with
// some residues masked ("hidden") for the model to predict. All three choices depend only on the
// seed and the sample's position in the run.
#pragma once

#include <cstdint>
#include <memory>

#include "trainer/data/batch_source.h"
#include "trainer/data/protein/proteins.h"

namespace tessera {

struct ProteinSourceOptions {
  int64_t sequences = 1;  // A smaller alignment is padded.
  int64_t residues = 1;
  double hidden_fraction = 0;  // The query is never hidden.
  int64_t draws = 1;           // Samples of each protein in an epoch.
  uint64_t seed = 0;
  bool shuffle = false;
};

std::unique_ptr<BatchSource> MakeProteinSource(Proteins proteins,
                                               const ProteinSourceOptions& options);

}  // namespace tessera
