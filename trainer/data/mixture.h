// Mixes several sources into one, in fixed proportions. Each source runs through its own epochs.
//
// The sources are interleaved deterministically rather than sampled. So any range of the stream has
// each source's share to within a few samples, and locating a position needs no index.
#pragma once

#include <memory>
#include <vector>

#include "trainer/data/batch_source.h"

namespace tessera {

struct WeightedSource {
  std::unique_ptr<BatchSource> source;
  double weight = 1;  // Above 0.
};

// `sources` must not be empty, and their batches must have the same tensors. The mixture's size()
// is the sum of their sizes.
std::unique_ptr<BatchSource> Mix(std::vector<WeightedSource> sources);

}  // namespace tessera
