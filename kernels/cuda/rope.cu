// RoPE on the queries and keys in one launch. The values are copied too, so the same pass splits
// the result of a fused QKV matmul, and in backward concatenates the three gradients for that
// matmul.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// Each thread handles a pack in the first half of a head, and the matching pack in the second half.
template <typename P>
__global__ void RopeKernel(const __grid_constant__ Rope k) {
  auto [row, pair] = P::Own((k.x[0].columns + k.x[1].columns + k.x[2].columns) / 2);
  if (row >= k.x[0].rows) return;
  int part = 0;
  for (; pair >= k.x[part].columns / 2; ++part) pair -= k.x[part].columns / 2;
  const int64_t feature = PlaceOf(pair, k.half).column;
  const Place first{row, 2 * pair - feature};
  const Place second{row, first.column + k.half};
  P low = P::Load(k.x[part], first);
  P high = P::Load(k.x[part], second);
  if (part < 2) {
    const int64_t angles = PlaceOf(row, k.table_rows).column * k.half + feature;
    const auto cos = Pack<float, P::kSize>::Load(k.cos + angles);
    const auto sin = Pack<float, P::kSize>::Load(k.sin + angles);
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) {
      const float turned = low[i] * cos[i] - high[i] * sin[i] * k.direction;
      high[i] = high[i] * cos[i] + low[i] * sin[i] * k.direction;
      low[i] = turned;
    }
  }
  low.Store(k.y[part], first);
  high.Store(k.y[part], second);
}

}  // namespace

void Start(const Rope& k, Stream stream) {
  const auto table = [](const float* data) {
    return Matrix::OfFloats(const_cast<float*>(data), 0, 0, 0);
  };
  const int64_t pairs = k.x[0].rows * (k.x[0].columns + k.x[1].columns + k.x[2].columns) / 2;
  WithPack(
      {k.x[0], k.x[1], k.x[2], k.y[0], k.y[1], k.y[2], table(k.cos), table(k.sin)}, k.half,
      [&]<typename P>(P) { Run(RopeKernel<P>, Blocks(pairs / P::kSize), kThreads, stream, k); });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
