// The delta rule's scan over chunks. The columns of a state never mix, so a block keeps a few of
// them in shared memory from the first chunk to the last, and no block waits for another.
#include "kernels/cuda/pack.h"
#include "kernels/delta_rule.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

// A thread has kScanRun adjacent columns of one row in each kScanSide rows.
constexpr int kScanSide = kernels::kDeltaChunk;
constexpr int kScanRun = 4;
constexpr int kScanColumns = kScanRun * kThreads / kScanSide;

using ScanTile = float[kScanSide][kScanSide + 1];

// Copies kScanSide columns of a chunk's `matrix`, from `first` on, with zeros beyond its edges.
__device__ void StageTile(const DeltaScan& k, const float* matrix, int first, ScanTile& tile) {
  __syncthreads();
  for (int n = threadIdx.x; n < kScanSide * kScanSide; n += kThreads) {
    const int row = n / kScanSide;
    const int column = first + n % kScanSide;
    const bool is_inside = row < k.rows && column < k.key_dim;
    tile[row][n % kScanSide] = is_inside ? matrix[row * k.key_dim + column] : 0;
  }
  __syncthreads();
}

// One function, so that the compiler sees which arrays are in shared memory and in registers.
// NOLINTNEXTLINE(readability-function-cognitive-complexity)
__global__ void __launch_bounds__(kThreads) DeltaScanKernel(DeltaScan k) {
  __shared__ float state[kMaxScannedKey][kScanColumns];
  __shared__ float updates[kScanSide][kScanColumns];
  __shared__ ScanTile tile;
  const int64_t scan = blockIdx.x;
  const int row = threadIdx.x / (kScanColumns / kScanRun);
  const int own = threadIdx.x % (kScanColumns / kScanRun) * kScanRun;
  const int column = blockIdx.y * kScanColumns + own;
  const int state_size = k.key_dim * k.value_dim;
  // The thread's element `c` in row `r` of a matrix [rows, value_dim], or null beyond its edges.
  const auto element = [&](float* matrix, int rows, int r, int c) {
    return r < rows && column + c < k.value_dim ? &matrix[r * k.value_dim + column + c] : nullptr;
  };

  for (int first = 0; first < k.key_dim; first += kScanSide) {
    for (int c = 0; c < kScanRun; ++c) {
      const float* const given = element(k.state + scan * state_size, k.key_dim, first + row, c);
      state[first + row][own + c] = given != nullptr ? *given : 0;
    }
  }
  for (int step = 0; step < k.chunks; ++step) {
    const int64_t chunk = scan * k.chunks + (k.is_backward ? k.chunks - 1 - step : step);
    float sums[kScanRun] = {};
    for (int first = 0; first < k.key_dim; first += kScanSide) {
      StageTile(k, k.readers + chunk * k.rows * k.key_dim, first, tile);
      for (int i = 0; i < kScanSide; ++i) {
#pragma unroll
        for (int c = 0; c < kScanRun; ++c) sums[c] += tile[row][i] * state[first + i][own + c];
      }
    }
#pragma unroll
    for (int c = 0; c < kScanRun; ++c) {
      float* const update = element(k.updates + chunk * k.rows * k.value_dim, k.rows, row, c);
      if (update != nullptr) *update = sums[c] += *update;
      updates[row][own + c] = sums[c];
    }
    for (int first = 0; first < k.key_dim; first += kScanSide) {
      StageTile(k, k.writers + chunk * k.rows * k.key_dim, first, tile);
      float added[kScanRun] = {};
      for (int i = 0; i < k.rows; ++i) {
#pragma unroll
        for (int c = 0; c < kScanRun; ++c) added[c] += tile[i][row] * updates[i][own + c];
      }
#pragma unroll
      for (int c = 0; c < kScanRun; ++c) {
        float* const kept = element(k.states + chunk * state_size, k.key_dim, first + row, c);
        if (kept == nullptr) continue;
        if (k.is_backward) added[c] += *kept;
        *kept = state[first + row][own + c];
        state[first + row][own + c] = k.decays[chunk] * state[first + row][own + c] + added[c];
      }
    }
  }
  for (int first = 0; first < k.key_dim; first += kScanSide) {
    for (int c = 0; c < kScanRun; ++c) {
      float* const last = element(k.state + scan * state_size, k.key_dim, first + row, c);
      if (last != nullptr) *last = state[first + row][own + c];
    }
  }
}

}  // namespace

void Start(const DeltaScan& k, Stream stream) {
  Run(DeltaScanKernel, dim3(k.scans, Blocks(k.value_dim, kScanColumns)), kThreads, stream, k);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
