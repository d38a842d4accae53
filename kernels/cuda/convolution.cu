// The short causal convolution with its SiLU. A thread has a pack of one token's channels, and
// finds the few tokens before it in the cache. Backward computes the sums again, so only `x` is
// saved.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

using kernels::ConvolvedRows;

template <typename P>
using WidePack = Pack<float, P::kSize>;

template <typename A, typename B, typename Sum>
__device__ void AddProducts(const A& a, const B& b, Sum& sum) {
#pragma unroll
  for (int i = 0; i < Sum::kSize; ++i) sum[i] += a[i] * b[i];
}

template <typename P>
__device__ P ConvolvedSums(const ConvolvedRows& in, Place at) {
  P sums = {};
  for (int64_t lag = 0; lag <= in.reach[at.row]; ++lag) {
    AddProducts(WidePack<P>::Load(in.weights, {lag, at.column}),
                P::Load(in.x, {at.row - lag, at.column}), sums);
  }
  return sums;
}

template <typename P>
__global__ void ConvolutionKernel(Convolution k) {
  const Place at = P::Own(k.y.columns);
  if (at.row >= k.y.rows) return;
  P y = ConvolvedSums<P>(k.in, at);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) y[i] *= Sigmoids(y[i]).x;
  y.Store(k.y, at);
}

template <typename P>
__global__ void SumGradientsKernel(ConvolutionBackward k) {
  const Place at = P::Own(k.dy.columns);
  if (at.row >= k.dy.rows) return;
  const P sums = ConvolvedSums<P>(k.in, at);
  const P dy = P::Load(k.dy, at);
  WidePack<P> dsums;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    const auto [sigmoid, shut] = Sigmoids(sums[i]);
    dsums[i] = dy[i] * sigmoid * (sums[i] * shut + 1);
  }
  dsums.Store(k.dsums, at);
}

template <typename P>
__global__ void InputGradientsKernel(ConvolutionBackward k) {
  const Place at = P::Own(k.dx.columns);
  if (at.row >= k.dx.rows) return;
  P dx = {};
  for (int64_t lag = 0; lag < k.in.weights.rows && at.row + lag < k.dx.rows; ++lag) {
    if (k.in.reach[at.row + lag] < lag) continue;
    AddProducts(WidePack<P>::Load(k.in.weights, {lag, at.column}),
                WidePack<P>::Load(k.dsums, {at.row + lag, at.column}), dx);
  }
  dx.Store(k.dx, at);
}

template <typename P>
__global__ void WeightGradientsKernel(ConvolutionBackward k) {
  const Place at = P::Own(k.parts.columns);
  if (at.row >= k.parts.rows) return;
  const auto [block, lag] = PlaceOf(at.row, k.in.weights.rows);
  WidePack<P> sum = {};
  for (int64_t t = block * k.block; t < (block + 1) * k.block && t < k.dx.rows; ++t) {
    if (k.in.reach[t] < lag) continue;
    AddProducts(P::Load(k.in.x, {t - lag, at.column}), WidePack<P>::Load(k.dsums, {t, at.column}),
                sum);
  }
  sum.Store(k.parts, at);
}

}  // namespace

void Start(const Convolution& k, Stream stream) {
  WithPack({k.in.x, k.in.weights, k.y}, k.y.columns, [&]<typename P>(P) {
    Run(ConvolutionKernel<P>, Blocks(k.y.rows * k.y.columns / P::kSize), kThreads, stream, k);
  });
}

void Start(const ConvolutionBackward& k, Stream stream) {
  WithPack({k.in.x, k.in.weights, k.dy, k.dsums, k.dx, k.parts}, k.dx.columns, [&]<typename P>(P) {
    const int64_t packs = k.dx.columns / P::kSize;
    Run(SumGradientsKernel<P>, Blocks(k.dx.rows * packs), kThreads, stream, k);
    Run(InputGradientsKernel<P>, Blocks(k.dx.rows * packs), kThreads, stream, k);
    Run(WeightGradientsKernel<P>, Blocks(k.parts.rows * packs), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
