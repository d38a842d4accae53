// The delta rule's passes between its batched matmuls. The names are those of kernels/delta_rule.h.
#include "kernels/cuda/pack.h"
#include "kernels/delta_rule.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// This many threads share a row, so that a head of 128 gives each one pack.
constexpr int kHeadLanes = 16;
constexpr float kNormEpsilon = kernels::kDeltaEpsilon;

template <typename P>
__device__ int FirstColumn() {
  return threadIdx.x % kHeadLanes * P::kSize;
}

template <typename P>
__global__ void __launch_bounds__(kThreads) SplitChunksKernel(ChunkedTokens k) {
  const int64_t row = ThreadNumber() / kHeadLanes;
  const auto [sequence, token] = PlaceOf(row, k.padded);
  const auto [sample, head] = PlaceOf(sequence, k.heads);
  const bool is_inside = sample * k.length < k.tokens.rows;
  const bool is_token = is_inside && token < k.length;
  const Place from{sample * k.length + token, head / k.copies * k.width};
  const auto load = [&](int column) {
    return is_token ? P::Load(k.tokens, {from.row, from.column + column}) : P{};
  };
  float factor = 1;
  if (k.factors != nullptr) {
    float squares = 0;
    for (int column = FirstColumn<P>(); column < k.width; column += kHeadLanes * P::kSize) {
      const P x = load(column);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) squares += x[i] * x[i];
    }
    factor = k.scale * rsqrtf(WarpSum(squares, kHeadLanes) + kNormEpsilon);
    if (is_inside && FirstColumn<P>() == 0) k.factors[row] = factor;
  }
  if (!is_inside) return;
  for (int column = FirstColumn<P>(); column < k.width; column += kHeadLanes * P::kSize) {
    const P x = load(column);
    Pack<float, P::kSize> y;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) y[i] = x[i] * factor;
    y.Store(k.chunks + row * k.width + column);
  }
}

// The sum of a pack over the heads that share its tokens.
template <typename Floats>
__device__ Floats SumOfCopies(const ChunkedTokens& k, int64_t offset) {
  Floats sum = {};
  for (int64_t copy = 0; copy < k.copies; ++copy) {
    const Floats x = Floats::Load(k.chunks + offset + copy * k.padded * k.width);
#pragma unroll
    for (int i = 0; i < Floats::kSize; ++i) sum[i] += x[i];
  }
  return sum;
}

template <typename P>
__global__ void __launch_bounds__(kThreads) JoinChunksKernel(JoinChunks call) {
  using Floats = Pack<float, P::kSize>;
  const ChunkedTokens& k = call.of;
  const auto [target, head] = PlaceOf(ThreadNumber() / kHeadLanes, k.heads / k.copies);
  const auto [sample, token] = PlaceOf(target, k.length);
  const int64_t row = (sample * k.heads + head * k.copies) * k.padded + token;
  const int width = target < k.tokens.rows ? k.width : 0;
  float along = 0;
  if (k.factors != nullptr) {
    for (int column = FirstColumn<P>(); column < width; column += kHeadLanes * P::kSize) {
      const auto x = SumOfCopies<Floats>(k, row * width + column);
      const Floats normalized = Floats::Load(call.normalized + row * width + column);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) along += x[i] * normalized[i];
    }
    along = WarpSum(along, kHeadLanes) / (k.scale * k.scale);
  }
  for (int column = FirstColumn<P>(); column < width; column += kHeadLanes * P::kSize) {
    const auto x = SumOfCopies<Floats>(k, row * width + column);
    const bool normalizes = k.factors != nullptr;
    const Floats normalized =
        normalizes ? Floats::Load(call.normalized + row * width + column) : Floats{};
    const float factor = normalizes ? k.factors[row] : 1;
    P y;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) y[i] = (x[i] - along * normalized[i]) * factor;
    y.Store(k.tokens, {target, head * width + column});
  }
}

template <typename P>
__global__ void __launch_bounds__(kThreads) RowDotsKernel(RowDots k) {
  const int64_t row = ThreadNumber() / kHeadLanes;
  const int64_t width = row < k.a.rows ? k.a.columns : 0;
  float sum = 0;
  for (int64_t column = FirstColumn<P>(); column < width; column += kHeadLanes * P::kSize) {
    const P a = P::Load(k.a, {row, column});
    const P b = P::Load(k.b, {row, column});
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) sum += a[i] * b[i];
  }
  sum = WarpSum(sum, kHeadLanes);
  if (width > 0 && FirstColumn<P>() == 0) k.dots[row] = sum;
}

// In the next two kernels a block has one chunk. A load from global memory must wait for the stores
// before it, which might alias it. So no loop over all rows has both.
constexpr int kChunkSide = kernels::kDeltaChunk;

// Thread j has column j.
__global__ void __launch_bounds__(kChunkSide) ChunkDecaysKernel(ChunkDecays k) {
  __shared__ float log_decay[kChunkSide];
  __shared__ float a[kChunkSide][kChunkSide];
  __shared__ float inverse[kChunkSide][kChunkSide];
  const int j = threadIdx.x;
  const int rows = j < k.rows ? k.rows : 0;
  const int solved = k.inverse != nullptr ? rows : 0;
  const int64_t first = int64_t{blockIdx.x} * k.rows;
  if (rows > 0) log_decay[j] = k.log_decay[first + j];
#pragma unroll 8
  for (int i = 0; i < solved; ++i) a[i][j] = k.beta[first + i] * k.kk[(first + i) * rows + j];
  __syncthreads();
  float log_gamma = 0;
  float log_d = 0;
  for (int i = 0; i < rows; ++i) {
    log_gamma += i <= j ? log_decay[i] : 0;
    log_d += i > j ? log_decay[i] : 0;
    const float d = i >= j ? Exp(log_d) : 0;
    k.d[(first + i) * rows + j] = d;
    if (solved > 0) a[i][j] *= d;
  }
  if (rows > 0) k.gamma[first + j] = Exp(log_gamma);
  __syncthreads();
  // Forward substitution, which reads `a` only below its diagonal.
  for (int i = 0; i < solved; ++i) {
    float x = i == j ? 1 : 0;
#pragma unroll 8
    for (int m = 0; m < i; ++m) x -= a[i][m] * inverse[m][j];
    inverse[i][j] = x;
    k.inverse[(first + i) * rows + j] = x;
  }
}

// kChunkPhases threads share the elementwise work on a column, and the first of them sums.
constexpr int kChunkPhases = kThreads / kChunkSide;

__global__ void __launch_bounds__(kThreads) ChunkDecaysBackwardKernel(ChunkDecaysBackward k) {
  __shared__ float through_a[kChunkSide][kChunkSide + 1];
  __shared__ float dlog_d[kChunkSide][kChunkSide + 1];
  const int j = threadIdx.x % kChunkSide;
  const int phase = threadIdx.x / kChunkSide;
  const int rows = j < k.rows ? k.rows : 0;
  const int summed = phase == 0 ? rows : 0;
  const int64_t first = int64_t{blockIdx.x} * k.rows;
  for (int i = phase; i < rows; i += kChunkPhases) {
    const int64_t at = (first + i) * rows + j;
    const float dqk = k.dqk[at] * k.d[at];
    through_a[i][j] = i > j ? -k.dkk[at] * k.d[at] : 0;
    dlog_d[i][j] = dqk * k.qk[at] + k.beta[first + i] * through_a[i][j] * k.kk[at];
    k.dqk[at] = dqk;
  }
  __syncthreads();
  for (int i = phase; i < rows; i += kChunkPhases) {
    k.dkk[(first + i) * rows + j] =
        k.beta[first + i] * through_a[i][j] + k.beta[first + j] * through_a[j][i];
  }
  // Each element becomes the sum of its column from its row on.
  float sum = summed > 0 ? k.dlog_delta[first + j] : 0;
  for (int i = summed - 1; i >= 0; --i) dlog_d[i][j] = sum += dlog_d[i][j];
  __syncthreads();
  if (summed == 0) return;
  float dlog_decay = 0;
  float dbeta = 0;
#pragma unroll 8
  for (int i = 0; i < rows; ++i) {
    dbeta += through_a[j][i] * k.kk[(first + i) * rows + j];  // K K^T is symmetric.
    dlog_decay += i < j ? dlog_d[j][i] : k.dlog_gamma[first + i];
  }
  k.dlog_decay[first + j] = dlog_decay;
  k.dbeta[first + j] += dbeta;
}

}  // namespace

void Start(const SplitChunks& k, Stream stream) {
  const ChunkedTokens& of = k.of;
  const unsigned blocks = Blocks(of.tokens.rows / of.length * of.heads * of.padded * kHeadLanes);
  WithPack({of.tokens}, of.width,
           [&]<typename P>(P) { Run(SplitChunksKernel<P>, blocks, kThreads, stream, of); });
}

void Start(const JoinChunks& k, Stream stream) {
  const ChunkedTokens& of = k.of;
  const unsigned blocks = Blocks(of.tokens.rows * (of.heads / of.copies) * kHeadLanes);
  WithPack({of.tokens}, of.width,
           [&]<typename P>(P) { Run(JoinChunksKernel<P>, blocks, kThreads, stream, k); });
}

void Start(const RowDots& k, Stream stream) {
  WithPack({k.a, k.b}, k.a.columns, [&]<typename P>(P) {
    Run(RowDotsKernel<P>, Blocks(k.a.rows * kHeadLanes), kThreads, stream, k);
  });
}

void Start(const ChunkDecays& k, Stream stream) {
  Run(ChunkDecaysKernel, k.chunks, kChunkSide, stream, k);
}

void Start(const ChunkDecaysBackward& k, Stream stream) {
  Run(ChunkDecaysBackwardKernel, k.chunks, kThreads, stream, k);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
