#include "autograd/cuda/pack.h"
#include "autograd/cuda/start.h"

namespace tessera::gpu {
namespace {

// A thread takes a pack in the first half of a head, and the one that goes with it in the second.
template <typename P>
__global__ void RopeKernel(Rope k) {
  const auto [row, pair] = P::Own(k.x.columns / 2);
  if (row >= k.x.rows) return;
  const int64_t feature = pair % k.half;
  const Place first{row, 2 * pair - feature};
  const Place second{row, first.column + k.half};
  const int64_t angles = row % k.table_rows * k.half + feature;
  P low = P::Load(k.x, first);
  P high = P::Load(k.x, second);
  for (int i = 0; i < P::kSize; ++i) {
    const float cos = k.cos[angles + i];
    const float sin = k.sin[angles + i] * k.direction;
    const float turned = low[i] * cos - high[i] * sin;
    high[i] = high[i] * cos + low[i] * sin;
    low[i] = turned;
  }
  low.Store(k.y, first);
  high.Store(k.y, second);
}

}  // namespace

void Start(const Rope& k, cudaStream_t stream) {
  WithPack({k.x, k.y}, k.half, [&]<typename P>(P) {
    Run(RopeKernel<P>, k.x.rows * k.x.columns / 2 / P::kSize, stream, k);
  });
}

}  // namespace tessera::gpu
