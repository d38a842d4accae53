#include "autograd/cuda/pack.h"
#include "autograd/cuda/start.h"

namespace tessera::gpu {
namespace {

template <typename P>
__global__ void AdamWKernel(AdamW k) {
  const Place at{0, ThreadNumber() * P::kSize};
  if (at.column >= k.weight.columns || *k.skip) return;
  const kernels::AdamWFactors& by = k.factors;
  const auto scale = static_cast<float>(*k.gradient_scale);
  P gradient = P::Load(k.gradient, at);
  P weight = P::Load(k.weight, at);
  P mean = P::Load(k.mean, at);
  P square = P::Load(k.mean_square, at);
  for (int i = 0; i < P::kSize; ++i) {
    const float g = gradient[i] * scale;
    mean[i] += (g - mean[i]) * by.mean_rate;
    square[i] += (g * g - square[i]) * by.square_rate;
    const float divisor = sqrtf(square[i]) * by.root_correction + by.epsilon;
    weight[i] = weight[i] * by.shrink - mean[i] / divisor * by.step_size;
  }
  weight.Store(k.weight, at);
  mean.Store(k.mean, at);
  square.Store(k.mean_square, at);
}

}  // namespace

void Start(const AdamW& k, cudaStream_t stream) {
  WithPack({k.weight, k.gradient, k.mean, k.mean_square}, k.weight.columns,
           [&]<typename P>(P) { Run(AdamWKernel<P>, k.weight.columns / P::kSize, stream, k); });
}

}  // namespace tessera::gpu
