// The scalars of an AdamW step that the host can compute in advance.
#pragma once

namespace tessera::kernels {

struct AdamWFactors {
  float mean_rate;        // 1 - beta1.
  float square_rate;      // 1 - beta2.
  float root_correction;  // 1 / sqrt(1 - beta2^step).
  float epsilon;
  float shrink;     // 1 - learning rate * weight decay.
  float step_size;  // Learning rate / (1 - beta1^step).
};

}  // namespace tessera::kernels
