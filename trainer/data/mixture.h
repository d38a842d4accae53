// Several sources as one, in fixed shares. Each starts over by itself.
//
// The sources take turns rather than being drawn, so any stretch of the stream has each one's share
// to within a few samples, and finding a position takes no memory.
#pragma once

#include <memory>
#include <vector>

#include "trainer/data/batch_source.h"

namespace tessera {

struct WeightedSource {
  std::unique_ptr<BatchSource> source;
  double weight = 1;  // Above 0.
};

// There must be one or more, whose batches have the same tensors. A pass has as many samples as
// they have together.
std::unique_ptr<BatchSource> Mix(std::vector<WeightedSource> sources);

}  // namespace tessera
