// A stateless shuffle: any rank can compute any position of it, without storing a permutation.
#pragma once

#include <cstdint>

namespace tessera {

// Returns the index of the sample at `position` of an endless stream. Each epoch of the stream
// visits all `size` samples once, in an order that depends on the seed and the epoch.
int64_t ShuffledSample(int64_t position, int64_t size, uint64_t seed);

}  // namespace tessera
