// A 32 x 32 matrix in the registers of one warp, and its matmul on tensor cores.
//
// Every tile has the same layout: a thread holds columns TileColumn() to TileColumn() + 7 of rows
// TileRow(0) to TileRow(3). So each memory access is 16 bytes, the result of one matmul is already
// laid out as an operand for the next, and nothing needs shared memory.
#pragma once

#include <cstdint>

#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {

struct BFloat16Tile {
  __device__ float At(int i, int c) const {
    const uint32_t pair = pairs[i][c / 2];
    return __uint_as_float(c % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
  }

  uint32_t pairs[4][4];
};

struct FloatTile {
  float values[4][8];
};

// Four threads share a row.
inline constexpr int kRowLanes = 4;

__device__ inline int TileRow(int i) {
  const int quad = threadIdx.x % kWarpSize / kRowLanes;
  return quad / 2 * 8 + 2 * i + quad % 2;
}

__device__ inline int TileColumn() { return threadIdx.x % kRowLanes * 8; }

// Elements beyond `rows` and `columns` are loaded as zeros, and StoreTile skips them.
__device__ inline BFloat16Tile LoadTile(const BFloat16* data, int64_t row_stride, int rows,
                                        int columns) {
  BFloat16Tile tile;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint4 row = {};
    if (TileRow(i) < rows && TileColumn() < columns) {
      row = Read<uint4>(data + TileRow(i) * row_stride + TileColumn());
    }
    auto& pairs = tile.pairs[i];
    pairs[0] = row.x, pairs[1] = row.y, pairs[2] = row.z, pairs[3] = row.w;
  }
  return tile;
}

__device__ inline void StoreTile(const BFloat16Tile& tile, BFloat16* data, int64_t row_stride,
                                 int rows, int columns) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (TileRow(i) >= rows || TileColumn() >= columns) continue;
    const auto& pairs = tile.pairs[i];
    Write(data + TileRow(i) * row_stride + TileColumn(),
          uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

__device__ inline BFloat16Tile Round(const FloatTile& wide, float factor = 1) {
  BFloat16Tile tile;
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int column = n % 4 * 2;
    const float* const two = &wide.values[n / 4][column];
    tile.pairs[n / 4][n % 4] = RoundToBFloat16(two[0] * factor, two[1] * factor);
  }
  return tile;
}

__device__ inline BFloat16Tile Transposed(const BFloat16Tile& tile) {
  BFloat16Tile result;
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    result.pairs[n % 4][n / 4] = TransposeBlock(tile.pairs[n / 4][n % 4]);
  }
  return result;
}

// Returns sum + a b^T.
__device__ inline FloatTile MultiplyTransposed(const BFloat16Tile& a, const BFloat16Tile& b,
                                               FloatTile sum = {}) {
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int k = n / 8 * 2;
    const int i = n / 4 % 2 * 2;
    const int j = n % 4;
    const int column = 2 * j;
    Mma(&sum.values[i][column], &sum.values[i + 1][column], &a.pairs[i][k], &a.pairs[i + 1][k],
        &b.pairs[j][k]);
  }
  return sum;
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
