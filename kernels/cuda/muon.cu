// Muon's work before and after the orthogonalization, each in one pass over memory.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

template <typename P>
__global__ void MomentumKernel(const Momentum k) {
  using Wide = Pack<float, P::kSize>;
  const Place place = P::Own(k.momentum.columns);
  if (place.row > 0) return;
  Wide momentum = Wide::Load(k.momentum, place);
  const Wide gradient = Wide::Load(k.gradient, place);
  const auto scale = static_cast<float>(*k.gradient_scale);
  const bool skips = *k.skip;
  P direction;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const float g = skips ? momentum[i] : gradient[i] * scale;
    momentum[i] += (g - momentum[i]) * k.rate;
    direction[i] = momentum[i] + (k.nesterov ? (g - momentum[i]) * k.rate : 0);
  }
  momentum.Store(k.momentum, place);
  direction.Store(k.direction, place);
}

template <typename P>
__global__ void DescentKernel(const Descent k) {
  using Wide = Pack<float, P::kSize>;
  const Place place = P::Own(k.weight.columns);
  if (place.row > 0 || *k.skip) return;
  Wide weight = Wide::Load(k.weight, place);
  const P direction = P::Load(k.direction, place);
  Pack<BFloat16, P::kSize> rounded;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    rounded[i] = weight[i] = weight[i] * k.shrink - direction[i] * k.step_size;
  }
  weight.Store(k.weight, place);
  if (k.rounded.data != nullptr) rounded.Store(k.rounded, place);
}

}  // namespace

void Start(const Momentum& k, Stream stream) {
  WithPack({k.direction, k.gradient, k.momentum}, k.momentum.columns, [&]<typename P>(P) {
    Run(MomentumKernel<P>, Blocks(k.momentum.columns / P::kSize), kThreads, stream, k);
  });
}

void Start(const Descent& k, Stream stream) {
  WithPack({k.direction, k.weight, k.rounded}, k.weight.columns, [&]<typename P>(P) {
    Run(DescentKernel<P>, Blocks(k.weight.columns / P::kSize), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
