// Converts the arguments of autograd/random.h to the request that kernels/philox.h takes.
#pragma once

#include <cstdint>

#include "autograd/random.h"
#include "kernels/philox.h"

namespace tessera {

// Hashes the key's seed and name, but not its step.
uint64_t HashOf(const RandomKey& key);

philox::Request RequestFor(const RandomKey& key, philox::Distribution distribution, const Box& box,
                           Range elements);

}  // namespace tessera
