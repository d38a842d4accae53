// Mixes several sources into one, in fixed proportions. Each source runs through its own epochs.
//
// The sources are interleaved deterministically rather than sampled. So any range of the stream has
// each source's share to within a few samples, and locating a position needs no index.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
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

// Returns `source` as a later phase of a run reads it: from `position` on, each of its Parts goes
// on from its entry of `starts`.
std::unique_ptr<BatchSource> Continue(std::unique_ptr<BatchSource> source, int64_t position,
                                      std::vector<int64_t> starts);

// How many of a mixture's first `count` samples each source supplies.
std::vector<int64_t> SharesOf(const std::vector<double>& weights, int64_t count);

// The Identity of each source, from that of their mixture.
std::vector<std::string> SplitIdentity(const std::string& identity, size_t sources);

}  // namespace tessera
