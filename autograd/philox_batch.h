// Generates Philox random numbers in vectorized batches on a CPU.
#pragma once

#include <cstdint>

#include "kernels/philox.h"

namespace tessera::philox {

inline constexpr int64_t kBatch = 64;

// Like Draw in kernels/philox.h, but writes kBatch numbers to `values`.
void DrawBatch(uint64_t key, uint64_t step, uint64_t counter, Distribution distribution,
               float* values);

}  // namespace tessera::philox
