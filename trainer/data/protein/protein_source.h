// Batches of proteins for the Evoformer or for AlphaFold. Each random choice in a sample depends
// only on the seed and the sample's position in the run.
#pragma once

#include <cstdint>
#include <memory>

#include "trainer/data/batch_source.h"
#include "trainer/data/protein/proteins.h"
#include "trainer/data/protein/samples.h"

namespace tessera {

struct ProteinSourceOptions {
  SampleOptions samples;
  int64_t draws = 1;  // Samples of each protein in an epoch.
  bool shuffle = false;
};

std::unique_ptr<BatchSource> MakeProteinSource(Proteins proteins,
                                               const ProteinSourceOptions& options);

}  // namespace tessera
