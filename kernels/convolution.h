// The inputs of the short causal convolution, for the CPU's and the GPU's kernels. It computes
// y[t] = silu(sum of weights[lag] * x[t - lag], for each lag from 0 to reach[t]).
#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace tessera::kernels {

struct ConvolvedRows {
  Matrix x;              // [tokens, channels], with a column stride of 1.
  Matrix weights;        // Contiguous float32 [taps, channels], by lag.
  const int64_t* reach;  // [tokens]. It is below the number of taps, and at most t.
};

}  // namespace tessera::kernels
