// AdamW over many tensors in one launch. It reads and writes each element once, and applies the
// scale of gradient clipping in the same pass.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

constexpr int kAdamWPack = 4;
constexpr int kAdamWChunk = kThreads * kAdamWPack;  // A block's share of a tensor.

struct AdamWLaunch {
  AdamW k;
  unsigned block_ends[AdamW::kMaxTensors];
};
static_assert(sizeof(AdamWLaunch) <= 4096);

template <typename P>
__device__ void Update(const AdamW& k, const AdamW::Tensor& x, int64_t first) {
  const kernels::AdamWFactors& by = k.factors;
  const auto scale = static_cast<float>(*k.gradient_scale);
  const P gradient = P::Load(x.gradient + first);
  P weight = P::Load(x.weight + first);
  P mean = P::Load(x.mean + first);
  P square = P::Load(x.mean_square + first);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const float g = gradient[i] * scale;
    mean[i] += (g - mean[i]) * by.mean_rate;
    square[i] += (g * g - square[i]) * by.square_rate;
    const float divisor = sqrtf(square[i]) * by.root_correction + by.epsilon;
    weight[i] = weight[i] * by.shrink - mean[i] / divisor * by.step_size;
  }
  weight.Store(x.weight + first);
  mean.Store(x.mean + first);
  square.Store(x.mean_square + first);
  if (x.rounded == nullptr) return;
  if constexpr (P::kSize == 1) {
    Pack<BFloat16, 1>{weight[0]}.Store(x.rounded + first);
  } else {
    Write(x.rounded + first,
          uint2{RoundToBFloat16(weight[0], weight[1]), RoundToBFloat16(weight[2], weight[3])});
  }
}

__global__ void AdamWKernel(const __grid_constant__ AdamWLaunch launch) {
  if (*launch.k.skip) return;
  int low = 0;
  for (int high = launch.k.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    blockIdx.x < launch.block_ends[middle] ? high = middle : low = middle + 1;
  }
  const AdamW::Tensor& x = launch.k.tensors[low];
  const int64_t chunk = blockIdx.x - (low == 0 ? 0 : launch.block_ends[low - 1]);
  const int64_t first = chunk * kAdamWChunk + int64_t{threadIdx.x} * kAdamWPack;
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const uintptr_t addresses =
      bits(x.gradient) | bits(x.weight) | bits(x.mean) | bits(x.mean_square) | 2 * bits(x.rounded);
  if (addresses % 16 == 0 && first + kAdamWPack <= x.size) {
    return Update<Pack<float, kAdamWPack>>(launch.k, x, first);
  }
  for (int64_t i = first; i < first + kAdamWPack && i < x.size; ++i) {
    Update<Pack<float, 1>>(launch.k, x, i);
  }
}

}  // namespace

void Start(const AdamW& k, Stream stream) {
  AdamWLaunch launch{k, {}};
  unsigned blocks = 0;
  for (int i = 0; i < k.count; ++i) {
    launch.block_ends[i] = blocks += Blocks(k.tensors[i].size, kAdamWChunk);
  }
  Run(AdamWKernel, blocks, kThreads, stream, launch);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
