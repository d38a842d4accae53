// The optimizer's two passes over `count` elements: the sum of squares for the gradient norm, and
// the AdamW update.
#pragma once

#include <cstdint>

#include "kernels/adamw_factors.h"

namespace tessera::kernels {

float SumOfSquares(const float* x, int64_t count);

// Updates `weight` and the two moments in place, from `gradient` times `gradient_scale`.
void AdamW(AdamWFactors factors, float gradient_scale, const float* gradient, int64_t count,
           float* weight, float* mean, float* mean_square);

}  // namespace tessera::kernels
