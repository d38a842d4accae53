// A shuffle that needs no memory, so that any rank can ask for any place in it.
#pragma once

#include <cstdint>

namespace tessera {

// The sample at `position` of a stream that takes each of `size` samples once an epoch, in an order
// that the seed and the epoch choose.
int64_t ShuffledSample(int64_t position, int64_t size, uint64_t seed);

}  // namespace tessera
