// From the arguments of random.h to those of philox.h.
#pragma once

#include <cstdint>

#include "autograd/random.h"
#include "kernels/philox.h"

namespace tessera {

// Of the seed and the name.
uint64_t HashOf(const RandomKey& key);

philox::Request RequestFor(const RandomKey& key, philox::Distribution distribution, const Box& box,
                           Range elements);

}  // namespace tessera
