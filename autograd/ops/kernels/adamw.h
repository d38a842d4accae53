// The optimizer's two passes over `count` elements.
#pragma once

#include <cstdint>

namespace tessera::kernels {

float SumOfSquares(const float* x, int64_t count);

struct AdamWFactors {
  float gradient_scale;
  float mean_rate;        // 1 - beta1.
  float square_rate;      // 1 - beta2.
  float root_correction;  // 1 / sqrt(1 - beta2^step).
  float epsilon;
  float shrink;     // 1 - learning rate * weight decay.
  float step_size;  // Learning rate / (1 - beta1^step).
};

void AdamW(AdamWFactors factors, const float* gradient, int64_t count, float* weight, float* mean,
           float* mean_square);

}  // namespace tessera::kernels
