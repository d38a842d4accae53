// The short causal convolution with its SiLU, for a range of tokens. It is one pass over memory
// each way, as backward computes the sums again. All matrices but the weights have the shape and
// dtype of `in.x`, and a column stride of 1.
#pragma once

#include "kernels/convolution.h"

namespace tessera::kernels {

void Convolve(const ConvolvedRows& in, Range tokens, const Matrix& y);

// Writes those tokens' rows of `dx`, and adds their share to `dweights` [taps, channels].
void ConvolveBackward(const ConvolvedRows& in, Range tokens, const Matrix& dy, const Matrix& dx,
                      float* dweights);

}  // namespace tessera::kernels
