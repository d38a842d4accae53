// Sums into float32 gradients. Each adds its terms in a fixed order, however the GPU schedules the
// threads.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// The columns that one block sums, which are kLanes packs wide. The block's threads form groups of
// kLanes, and the groups take the rows in turn.
template <int kLanes, int kSize>
struct Strip {
  static constexpr int kGroups = kThreads / kLanes;
  static constexpr int kColumns = kLanes * kSize;

  __device__ static int Group() { return threadIdx.x / kLanes; }
  __device__ static int64_t Column() {
    return blockIdx.y * kColumns + threadIdx.x % kLanes * kSize;
  }

  // Sums `own` over the groups, into this block's columns of one `row` of `target`. All threads of
  // the block must call it, exactly once.
  __device__ static void Store(const Pack<float, kSize>& own, const Matrix& target, int64_t row,
                               bool adds) {
    __shared__ float all[kThreads * kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) all[threadIdx.x * kSize + i] = own[i];
    __syncthreads();
    const int thread = threadIdx.x;
    const int64_t column = blockIdx.y * kColumns + thread;
    if (thread >= kColumns || column >= target.columns) return;
    float* const place = Pack<float>::At(target, {row, column});
    float sum = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) sum += all[group * kColumns + threadIdx.x];
    *place = adds ? *place + sum : sum;
  }
};

template <typename P>
using NarrowStrip = Strip<8, P::kSize>;
template <typename P>
using WideStrip = Strip<kWarpSize, P::kSize>;

template <typename P>
__device__ void AddTo(Pack<float, P::kSize>& sum, const P& term) {
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) sum[i] += term[i];
}

template <typename P>
__global__ void ColumnSumsKernel(ColumnSums k) {
  using S = NarrowStrip<P>;
  Pack<float, P::kSize> sum = {};
  if (S::Column() < k.x.columns) {
#pragma unroll 4
    for (int64_t row = blockIdx.x * S::kGroups + S::Group(); row < k.x.rows;
         row += gridDim.x * S::kGroups) {
      AddTo(sum, P::Load(k.x, {row, S::Column()}));
    }
  }
  S::Store(sum, k.sums, blockIdx.x, k.adds);
}

// The blocks at an id's first occurrence sum all of its occurrences. The other blocks exit at once.
template <typename P>
__global__ void EmbeddingBackwardKernel(EmbeddingBackward k) {
  using S = WideStrip<P>;
  const int64_t first = blockIdx.x;
  const int64_t id = k.sorted_ids[first];
  if (id < 0 || id >= k.dtable.rows || (first > 0 && k.sorted_ids[first - 1] == id)) return;
  int64_t end = first + 1;
  int64_t step = 1;
  const auto reaches = [&] {
    return end + step <= k.dy.rows && k.sorted_ids[end + step - 1] == id;
  };
  for (; reaches(); step *= 2) end += step;
  for (step /= 2; step > 0; step /= 2) end += reaches() ? step : 0;

  Pack<float, P::kSize> sum = {};
  if (S::Column() < k.dy.columns) {
#pragma unroll 8
    for (int64_t i = first + S::Group(); i < end; i += S::kGroups) {
      AddTo(sum, P::Load(k.dy, {k.order[i], S::Column()}));
    }
  }
  S::Store(sum, k.dtable, id, /*adds=*/true);
}

template <typename P>
__global__ void AccumulateKernel(Accumulate k) {
  using Wide = Pack<float, P::kSize>;
  const Place at = P::Own(k.x.columns);
  if (at.row >= k.x.rows) return;
  const float scale = k.scale != nullptr ? *k.scale : 1;
  const P x = P::Load(k.x, at);
  Wide sum = k.adds ? Wide::Load(k.target, at) : Wide{};
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) sum[i] += x[i] * scale;
  sum.Store(k.target, at);
}

}  // namespace

void Start(const ColumnSums& k, Stream stream) {
  WithPack({k.x}, k.x.columns, [&]<typename P>(P) {
    Run(ColumnSumsKernel<P>,
        {Blocks(k.sums.rows, 1), Blocks(k.x.columns, NarrowStrip<P>::kColumns)}, kThreads, stream,
        k);
  });
}

void Start(const EmbeddingBackward& k, Stream stream) {
  WithPack({k.dy}, k.dy.columns, [&]<typename P>(P) {
    Run(EmbeddingBackwardKernel<P>,
        {Blocks(k.dy.rows, 1), Blocks(k.dy.columns, WideStrip<P>::kColumns)}, kThreads, stream, k);
  });
}

void Start(const Accumulate& k, Stream stream) {
  WithPack({k.x, k.target}, k.x.columns, [&]<typename P>(P) {
    Run(AccumulateKernel<P>, Blocks(k.x.rows * k.x.columns / P::kSize), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
