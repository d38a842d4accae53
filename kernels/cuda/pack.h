// Vectorized loads and stores for the GPU kernels. Each thread handles a "pack" of adjacent
// elements: kPackSize elements where alignment allows, and otherwise one. A kernel needs such wide
// accesses to reach the memory's bandwidth.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/device.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {

inline constexpr int kThreads = 256;
inline constexpr int kWarpSize = 32;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

using BFloat16 = uint16_t;

inline unsigned Blocks(int64_t items, int64_t per_block = kThreads) {
  return static_cast<unsigned>((items + per_block - 1) / per_block);
}

__device__ inline int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__device__ inline float Exp(float x) { return Exp2(x * kLog2E); }

// Returns sigmoid(x) and 1 - sigmoid(x). A subtraction would lose the precision of the smaller.
__device__ inline float2 Sigmoids(float x) {
  const float ratio = Exp(-fabsf(x));
  const float larger = __fdividef(1, 1 + ratio);
  return x < 0 ? float2{ratio * larger, larger} : float2{larger, ratio * larger};
}

// These reduce over each group of `lanes` consecutive threads of a warp. `lanes` must be a power of
// two. Every thread of the group gets the result.
__device__ inline float WarpSum(float x, int lanes = kWarpSize) {
  for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(~0U, x, step);
  return x;
}

__device__ inline float WarpMax(float x, int lanes = kWarpSize) {
  for (int step = 1; step < lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0U, x, step));
  return x;
}

struct Place {
  int64_t row;
  int64_t column;
};

// Returns the row and column of element `index` in row-major order. It divides in 32 bits where it
// can, because 64-bit division is several times slower.
__device__ inline Place PlaceOf(int64_t index, int64_t columns) {
  const int64_t row = (index | columns) >> 32 == 0
                          ? static_cast<uint32_t>(index) / static_cast<uint32_t>(columns)
                          : index / columns;
  return {row, index - row * columns};
}

// `kCount` elements that have type T in memory and are floats in registers. A uint8_t is not
// converted, but carried in a float's bits.
template <typename T, int kCount = kPackSize>
struct Pack {
  static constexpr int kSize = kCount;

  // Returns the position of this thread's pack in a matrix with `columns` columns. The position may
  // lie beyond the last row.
  __device__ static Place Own(int64_t columns) { return PlaceOf(ThreadNumber() * kSize, columns); }

  __device__ static T* At(const Matrix& x, Place place) {
    return reinterpret_cast<T*>(x.data) + place.row * x.row_stride + place.column;
  }

  __device__ static Pack Load(const Matrix& x, Place place) { return Load(At(x, place)); }
  __device__ void Store(const Matrix& x, Place place) const { Store(At(x, place)); }

  __device__ static Pack Load(const T* address) {
    Pack pack;
    if constexpr (kSize == 1 && std::is_same_v<T, float>) {
      pack[0] = *address;
    } else if constexpr (kSize == 1) {
      pack[0] = __uint_as_float(uint32_t{*address} << 16);
    } else if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const auto four = Read<float4>(address + i);
        pack[i] = four.x, pack[i + 1] = four.y, pack[i + 2] = four.z, pack[i + 3] = four.w;
      }
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const auto raw = Read<uint4>(address);
      const uint32_t pairs[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        pack[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000);
      }
    } else {
      const auto raw = Read<uint2>(address);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        pack[i] = __uint_as_float((i < 4 ? raw.x : raw.y) >> (i % 4 * 8) & 0xFF);
      }
    }
    return pack;
  }

  __device__ void Store(T* address) const {
    const auto& v = values;
    if constexpr (kSize == 1 && std::is_same_v<T, float>) {
      *address = v[0];
    } else if constexpr (kSize == 1) {
      *address = static_cast<T>(RoundToBFloat16(v[0], 0));
    } else if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        Write(address + i, float4{v[i], v[i + 1], v[i + 2], v[i + 3]});
      }
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      Write(address, uint4{RoundToBFloat16(v[0], v[1]), RoundToBFloat16(v[2], v[3]),
                           RoundToBFloat16(v[4], v[5]), RoundToBFloat16(v[6], v[7])});
    } else {
      uint32_t words[2] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i / 4] |= __float_as_uint(v[i]) << (i % 4 * 8);
      Write(address, uint2{words[0], words[1]});
    }
  }

  // Returns `x` as it would be after a Store and a Load.
  __device__ static float Rounded(float x) {
    return std::is_same_v<T, float> ? x : __uint_as_float(RoundToBFloat16(0, x));
  }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  float values[kSize];
};

// Calls `body` with a Pack of kPackSize elements of the dtype of `x`.
template <typename Body>
void WithWholePack(const Matrix& x, const Body& body) {
  x.is_bfloat16 ? body(Pack<BFloat16>()) : body(Pack<float>());
}

// Calls `body` with the widest Pack that the matrices' alignment allows and whose size divides
// `columns`. The Pack has the dtype of the first matrix.
template <typename Body>
void WithPack(std::initializer_list<Matrix> matrices, int64_t columns, const Body& body) {
  bool is_aligned = columns % kPackSize == 0;
  for (const Matrix& x : matrices) {
    is_aligned &= reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && x.row_stride % kPackSize == 0;
  }
  const Matrix& first = *matrices.begin();
  if (is_aligned) return WithWholePack(first, body);
  first.is_bfloat16 ? body(Pack<BFloat16, 1>()) : body(Pack<float, 1>());
}

// A square tile of a matrix that one block transposes through shared memory, so that the block both
// reads and writes whole packs. Each thread holds kPacks packs.
class Square {
 public:
  static constexpr int kSide = 64;
  static constexpr int kPacks = kSide * kSide / kPackSize / kThreads;

  static unsigned CountIn(int64_t rows, int64_t columns) {
    return Blocks(rows, kSide) * Blocks(columns, kSide);
  }

  __device__ Square(int64_t rows, int64_t columns, int64_t number)
      : rows_(rows), columns_(columns), corner_(PlaceOf(number, (columns + kSide - 1) / kSide)) {}

  __device__ Square Transposed() const {
    Square other = *this;
    other.rows_ = columns_, other.columns_ = rows_, other.corner_ = {corner_.column, corner_.row};
    return other;
  }

  __device__ Place Own(int pack) const {
    return {corner_.row * kSide + Row(pack), corner_.column * kSide + Column()};
  }
  __device__ bool Has(int pack) const {
    return Own(pack).row < rows_ && Own(pack).column < columns_;
  }

  // Replaces this thread's packs of the tile by its packs of the transposed tile. All threads of
  // the block must call it, exactly once.
  template <typename P>
  __device__ static void Transpose(P (&packs)[kPacks]) {
    __shared__ float square[kSide][kSide + 1];
#pragma unroll
    for (int n = 0; n < kPacks * kPackSize; ++n) {
      square[Row(n / kPackSize)][Column() + n % kPackSize] = packs[n / kPackSize][n % kPackSize];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kPacks * kPackSize; ++n) {
      packs[n / kPackSize][n % kPackSize] = square[Column() + n % kPackSize][Row(n / kPackSize)];
    }
  }

 private:
  static constexpr int kAcross = kSide / kPackSize;

  __device__ static int Row(int pack) { return (threadIdx.x + pack * kThreads) / kAcross; }
  __device__ static int Column() { return threadIdx.x % kAcross * kPackSize; }

  int64_t rows_;
  int64_t columns_;
  Place corner_;
};

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
