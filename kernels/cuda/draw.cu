// Counter-based random numbers. Each thread computes one value from its element's index.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

__global__ void DrawKernel(const __grid_constant__ Draw k) {
  const int64_t i = ThreadNumber();
  if (i >= k.request.count) return;
  k.values[i] = k.request.ValueAt(i, k.step != nullptr ? *k.step : k.request.step);
}

}  // namespace

void Start(const Draw& k, Stream stream) {
  Run(DrawKernel, Blocks(k.request.count), kThreads, stream, k);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
