// RMSNorm and LayerNorm, fused with the residual add before them, in one pass forward and one
// backward. A team of threads keeps a row in registers, and a block has several teams, so narrow
// rows fill the GPU too.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// The threads that share a row, each with kPacks packs of it.
template <int kPacks>
struct Team {
  // The team's size is the smallest power of two that covers the row.
  __host__ __device__ explicit Team(int64_t row_width) : width(static_cast<int>(row_width)) {
    while (size * kPacks * kPackSize < width) size *= 2;
  }

  __host__ __device__ int PerBlock() const { return kThreads / size; }
  __device__ int Member() const { return threadIdx.x & (size - 1); }
  __device__ int Column(int pack) const { return (pack * size + Member()) * kPackSize; }

  // Sums `x` over the team. All threads of the block must call it.
  __device__ float2 Sum(float2 x) const {
    const int lanes = size < kWarpSize ? size : kWarpSize;
    x = {WarpSum(x.x, lanes), WarpSum(x.y, lanes)};
    if (size <= kWarpSize) return x;
    __shared__ float2 warps[kThreads / kWarpSize];
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = x;
    __syncthreads();
    x = {0, 0};
    for (int member = 0; member < size; member += kWarpSize) {
      const float2 part = warps[(threadIdx.x - Member() + member) / kWarpSize];
      x = {x.x + part.x, x.y + part.y};
    }
    return x;
  }

  int width;
  int size = 1;
};

// NOLINTBEGIN(*-cognitive-complexity): the loops are unrolled, so that a row stays in registers.
template <typename P, int kPacks>
__global__ __launch_bounds__(kThreads) void NormKernel(const __grid_constant__ Norm k) {
  const Team<kPacks> team(k.x.columns);
  const int64_t row = int64_t{blockIdx.x} * team.PerBlock() + threadIdx.x / team.size;
  const auto has = [&](int p) { return row < k.x.rows && team.Column(p) < team.width; };
  const bool centers = k.bias.data != nullptr;
  P x[kPacks] = {};
  P branch[kPacks] = {};
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (has(p)) x[p] = P::Load(k.x, {row, team.Column(p)});
    if (has(p) && k.branch.data != nullptr) branch[p] = P::Load(k.branch, {row, team.Column(p)});
  }
  float mean = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    // The sum is rounded as it is stored, so that backward sees the same values.
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) mean += x[p][i] = P::Rounded(x[p][i] + branch[p][i]);
    if (has(p) && k.branch.data != nullptr) x[p].Store(k.sum, {row, team.Column(p)});
  }
  mean = centers ? team.Sum({mean, 0}).x / team.width : 0;
  float square = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (!has(p)) continue;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) square += (x[p][i] - mean) * (x[p][i] - mean);
  }
  const float scale = rsqrtf(team.Sum({square, 0}).x / team.width + k.epsilon);
  if (team.Member() == 0 && row < k.x.rows) Write(k.statistics + 2 * row, float2{mean, scale});
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (!has(p)) continue;
    const P weight = P::Load(k.weight, {0, team.Column(p)});
    const P bias = centers ? P::Load(k.bias, {0, team.Column(p)}) : P{};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[p][i] = (x[p][i] - mean) * scale * weight[i] + bias[i];
    x[p].Store(k.y, {row, team.Column(p)});
  }
}

// Sums `own` over the block's teams, and stores the result in the block's row of `parts`, starting
// at column `first`.
template <int kPacks>
__device__ void StoreBlockSums(const Team<kPacks>& team, const Pack<float> (&own)[kPacks],
                               const Matrix& parts, int first) {
  __shared__ float all[kThreads * kPackSize];
  const int columns = team.size * kPackSize;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) all[threadIdx.x * kPackSize + i] = own[p][i];
    __syncthreads();
    for (int i = threadIdx.x; i < columns && p * columns + i < team.width; i += kThreads) {
      float sum = 0;
      for (int other = 0; other < team.PerBlock(); ++other) sum += all[other * columns + i];
      *Pack<float>::At(parts, {blockIdx.x, first + p * columns + i}) = sum;
    }
  }
}

template <typename P, int kPacks, bool kCenters>
__global__ __launch_bounds__(kThreads, kPacks > 2 ? 1 : 2) void NormBackwardKernel(
    const __grid_constant__ NormBackward k) {
  const Team<kPacks> team(k.x.columns);
  Pack<float> dweight[kPacks] = {};
  Pack<float> dbias[kPacks] = {};
  for (int64_t first = int64_t{blockIdx.x} * team.PerBlock(); first < k.x.rows;
       first += int64_t{gridDim.x} * team.PerBlock()) {
    const int64_t row = first + threadIdx.x / team.size;
    const auto has = [&](int p) { return row < k.x.rows && team.Column(p) < team.width; };
    const auto [mean, scale] = row < k.x.rows ? Read<float2>(k.statistics + 2 * row) : float2{};
    P x[kPacks] = {};
    P g[kPacks] = {};
    P dx[kPacks] = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!has(p)) continue;
      x[p] = P::Load(k.x, {row, team.Column(p)});
      g[p] = P::Load(k.dy, {row, team.Column(p)});
      if (k.dsum.data != nullptr) dx[p] = P::Load(k.dsum, {row, team.Column(p)});
    }
    float2 sums = {0, 0};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!has(p)) continue;
      const P weight = P::Load(k.weight, {0, team.Column(p)});
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        x[p][i] = (x[p][i] - mean) * scale;
        dweight[p][i] += g[p][i] * x[p][i];
        if (kCenters) dbias[p][i] += g[p][i];
        g[p][i] *= weight[i];
        sums = {sums.x + g[p][i] * x[p][i], kCenters ? sums.y + g[p][i] : 0};
      }
    }
    sums = team.Sum(sums);
    const float along = sums.x / team.width;
    const float shift = sums.y / team.width;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) dx[p][i] += scale * (g[p][i] - x[p][i] * along - shift);
      if (has(p)) dx[p].Store(k.dx, {row, team.Column(p)});
    }
  }
  StoreBlockSums(team, dweight, k.parts, 0);
  if (kCenters) StoreBlockSums(team, dbias, k.parts, team.width);
}
// NOLINTEND(*-cognitive-complexity)

// Calls `body` with a Pack of the dtype of `x`, and the number of packs per thread.
template <typename Body>
void WithTeam(const Matrix& x, const Body& body) {
  WithWholePack(x, [&](auto pack) {
    x.columns <= kMaxNormWidth / 2 ? body(pack, std::integral_constant<int, 2>())
                                   : body(pack, std::integral_constant<int, 4>());
  });
}

}  // namespace

void Start(const Norm& k, Stream stream) {
  WithTeam(k.x, [&]<typename P, typename Packs>(P, Packs) {
    const int teams = Team<Packs::value>(k.x.columns).PerBlock();
    Run(NormKernel<P, Packs::value>, Blocks(k.x.rows, teams), kThreads, stream, k);
  });
}

void Start(const NormBackward& k, Stream stream) {
  WithTeam(k.x, [&]<typename P, typename Packs>(P, Packs) {
    Run(k.centers ? NormBackwardKernel<P, Packs::value, true>
                  : NormBackwardKernel<P, Packs::value, false>,
        Blocks(k.parts.rows, 1), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
