#include <cfloat>

#include "autograd/cuda/pack.h"
#include "autograd/cuda/start.h"

namespace tessera::gpu {
namespace {

// A sum of exponentials, as exp(shift) * sum.
struct Exponentials {
  __device__ void RaiseShiftTo(float least) {
    if (least <= shift) return;
    sum *= expf(shift - least);
    shift = least;
  }

  float shift;
  float sum;
};

// A block takes a row.
template <typename P>
__global__ void StatisticsKernel(SoftmaxStatistics k) {
  const int64_t row = blockIdx.x;
  Exponentials own{-FLT_MAX, 0};
  for (int64_t column = threadIdx.x * P::kSize; column < k.logits.columns;
       column += kThreads * P::kSize) {
    P logits = P::Load(k.logits, {row, column});
    float most = own.shift;
    for (int i = 0; i < P::kSize; ++i) most = fmaxf(most, logits[i]);
    own.RaiseShiftTo(most);
    for (int i = 0; i < P::kSize; ++i) own.sum += expf(logits[i] - own.shift);
  }

  __shared__ Exponentials parts[kThreads];  // NOLINT(modernize-avoid-c-arrays): for device code.
  for (unsigned left = kThreads / 2; left > 0; left /= 2) {
    if (threadIdx.x / left == 1) parts[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= left) continue;
    const Exponentials other = parts[threadIdx.x + left];
    own.RaiseShiftTo(other.shift);
    own.sum += other.sum * expf(other.shift - own.shift);
  }
  if (threadIdx.x > 0) return;
  const int64_t target = k.targets[row];
  const bool is_here = target >= 0 && target < k.logits.columns;
  k.statistics[2 * row] = own.shift + logf(own.sum);
  k.statistics[2 * row + 1] = is_here ? static_cast<float>(*P::At(k.logits, {row, target})) : 0;
}

template <typename P>
__global__ void StatisticsBackwardKernel(SoftmaxStatisticsBackward k) {
  const Place at = P::Own(k.dlogits.columns);
  if (at.row >= k.dlogits.rows) return;
  const float logsumexp = k.in.statistics[2 * at.row];
  const int64_t target = k.in.targets[at.row] - at.column;
  const float* const grads = k.grads + 2 * at.row;
  P values = P::Load(k.in.logits, at);
  for (int i = 0; i < P::kSize; ++i) {
    values[i] = grads[0] * expf(values[i] - logsumexp) + (i == target ? grads[1] : 0);
  }
  values.Store(k.dlogits, at);
}

}  // namespace

void Start(const SoftmaxStatistics& k, cudaStream_t stream) {
  WithPack({k.logits}, k.logits.columns,
           [&]<typename P>(P) { Run(StatisticsKernel<P>, k.logits.rows * kThreads, stream, k); });
}

void Start(const SoftmaxStatisticsBackward& k, cudaStream_t stream) {
  WithPack({k.in.logits, k.dlogits}, k.dlogits.columns, [&]<typename P>(P) {
    Run(StatisticsBackwardKernel<P>, k.dlogits.rows * k.dlogits.columns / P::kSize, stream, k);
  });
}

}  // namespace tessera::gpu
