// Softmax statistics and cross-entropy. Each block handles one row, and finds its maximum and its
// sum of exponentials in one pass. The fused kernel then reads the row again for the gradient, in
// reverse order, while the row is still in the L2 cache.
#include <cfloat>

#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

constexpr int kMaxRowThreads = 1024;

// Returns the threads per row. Long rows get large blocks, so that few rows are in flight and the
// cache can hold them.
int RowThreads(int64_t columns) {
  if (columns > 16384) return kMaxRowThreads;
  return columns > 256 ? kThreads : kWarpSize;
}

// All threads of the block must call it, once, and all get the result.
template <typename P>
__device__ float LogSumExp(const Matrix& logits, int64_t row) {
  float shift = -FLT_MAX;
  float sum = 0;
#pragma unroll 2
  for (int64_t column = threadIdx.x * P::kSize; column < logits.columns;
       column += blockDim.x * P::kSize) {
    P pack = P::Load(logits, {row, column});
    if (const int64_t left = logits.columns - column; left < P::kSize) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) pack[i] = i < left ? pack[i] : -INFINITY;
    }
    float most = shift;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) most = fmaxf(most, pack[i]);
    sum *= Exp(shift - most);
    shift = most;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) sum += Exp(pack[i] - shift);
  }

  const auto join_lanes = [&] {
    const float most = WarpMax(shift);
    sum = WarpSum(sum * Exp(shift - most));
    shift = most;
  };
  __shared__ float2 warps[kMaxRowThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  join_lanes();
  if (lane == 0) warps[threadIdx.x / kWarpSize] = {shift, sum};
  __syncthreads();
  const bool is_warp = lane < blockDim.x / kWarpSize;
  shift = is_warp ? warps[lane].x : -FLT_MAX;
  sum = is_warp ? warps[lane].y : 0;
  join_lanes();
  return shift + logf(sum);
}

__device__ float LogitOf(const Matrix& logits, int64_t row, int64_t target) {
  if (target < 0 || target >= logits.columns) return 0;
  return logits.is_bfloat16 ? Pack<BFloat16, 1>::Load(logits, {row, target})[0]
                            : Pack<float, 1>::Load(logits, {row, target})[0];
}

// `grads.x` is the gradient of the log-sum-exp, and `grads.y` the gradient of the target's logit.
template <typename P>
__device__ P LogitGradients(const Matrix& logits, Place at, int64_t target, float logsumexp,
                            float2 grads) {
  P pack = P::Load(logits, at);
  const auto left = static_cast<int>(logits.columns - at.column);
  const int own =
      target < 0 || target >= logits.columns ? -1 : static_cast<int>(target - at.column);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    pack[i] = i < left ? grads.x * Exp(pack[i] - logsumexp) + (i == own ? grads.y : 0) : 0;
  }
  return pack;
}

template <typename P>
__global__ __launch_bounds__(kMaxRowThreads) void StatisticsKernel(SoftmaxStatistics k) {
  const int64_t row = blockIdx.x;
  const float logsumexp = LogSumExp<P>(k.logits, row);
  if (threadIdx.x > 0) return;
  k.statistics[2 * row] = logsumexp;
  k.statistics[2 * row + 1] = LogitOf(k.logits, row, k.targets[row]);
}

template <typename P>
__global__ void StatisticsBackwardKernel(SoftmaxStatisticsBackward k) {
  const Place at = P::Own((k.dlogits.columns + P::kSize - 1) / P::kSize * P::kSize);
  if (at.row >= k.dlogits.rows) return;
  LogitGradients<P>(k.in.logits, at, k.in.targets[at.row], k.in.statistics[2 * at.row],
                    {k.grads[2 * at.row], k.grads[2 * at.row + 1]})
      .Store(k.dlogits, at);
}

template <typename P>
__global__ __launch_bounds__(kMaxRowThreads) void CrossEntropyKernel(CrossEntropy k) {
  const int64_t row = blockIdx.x;
  const int64_t target = k.targets[row];
  // The barrier in LogSumExp keeps this read ahead of every write.
  const float logit = threadIdx.x == 0 ? LogitOf(k.logits, row, target) : 0;
  const float logsumexp = LogSumExp<P>(k.logits, row);
  if (threadIdx.x == 0) k.losses[row] = target < 0 ? 0 : logsumexp - logit;
  const float weight = target < 0 ? 0 : 1;
#pragma unroll 2
  for (int64_t pack = (k.logits.columns - 1) / P::kSize - threadIdx.x; pack >= 0;
       pack -= blockDim.x) {
    const Place at{row, pack * P::kSize};
    LogitGradients<P>(k.logits, at, target, logsumexp, {weight, -weight}).Store(k.logits, at);
  }
}

}  // namespace

void Start(const SoftmaxStatistics& k, Stream stream) {
  WithPack({k.logits}, 0, [&]<typename P>(P) {
    Run(StatisticsKernel<P>, Blocks(k.logits.rows, 1), RowThreads(k.logits.columns), stream, k);
  });
}

void Start(const SoftmaxStatisticsBackward& k, Stream stream) {
  WithPack({k.in.logits, k.dlogits}, 0, [&]<typename P>(P) {
    Run(StatisticsBackwardKernel<P>, Blocks(k.dlogits.rows * Blocks(k.dlogits.columns, P::kSize)),
        kThreads, stream, k);
  });
}

void Start(const CrossEntropy& k, Stream stream) {
  WithPack({k.logits}, 0, [&]<typename P>(P) {
    Run(CrossEntropyKernel<P>, Blocks(k.logits.rows, 1), RowThreads(k.logits.columns), stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
