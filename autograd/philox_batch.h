// Many of Philox's numbers at once, on a CPU.
#pragma once

#include <cstdint>

#include "kernels/philox.h"

namespace tessera::philox {

inline constexpr int64_t kBatch = 64;

// As Draw, for kBatch numbers.
void DrawBatch(uint64_t key, uint64_t step, uint64_t counter, Distribution distribution,
               float* values);

}  // namespace tessera::philox
