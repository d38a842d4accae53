// CPU versions of what kernels/cuda/device.h and CUDA's headers provide, so that a kernel's source
// runs without a GPU. Each thread of a block is a fiber, so barriers, shuffles and tensor-core
// instructions work as on a GPU. The emulator checks a kernel's logic and alignment, and says
// nothing of its speed or of races between blocks.
#pragma once

#define TESSERA_GPU_TARGET emulated

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "kernels/cuda/start.h"

// NOLINTBEGIN: the names are CUDA's.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

namespace tessera::gpu::emulated {

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}

  unsigned x, y;
};
struct Index {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

extern thread_local constinit Index threadIdx, blockIdx, blockDim, gridDim;

// Runs `thread` once for each thread of each block. Throws if a thread faults.
void RunGrid(dim3 blocks, int threads, const std::function<void()>& thread);
// Aborts the kernel. RunGrid then throws.
void Fault(const char* what);

void __syncthreads();

// Exchanges values within a warp, and returns every lane's. All 32 lanes must call FromAllLanes.
using Words = std::array<uint32_t, 6>;
const std::array<Words, 32>& FromAllLanes(const Words& own);

template <typename T>
T __shfl_xor_sync(unsigned, T x, int mask) {
  return std::bit_cast<T>(FromAllLanes({std::bit_cast<uint32_t>(x)})[threadIdx.x % 32 ^ mask][0]);
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline uint32_t umax(uint32_t a, uint32_t b) { return std::max(a, b); }
inline void atomicMax(uint32_t* address, uint32_t x) { *address = std::max(*address, x); }

template <typename Arguments>
void Run(void (*kernel)(Arguments), dim3 blocks, int threads, Stream, const Arguments& k) {
  RunGrid(blocks, threads, [&] { kernel(k); });
}

template <typename Word>
Word Read(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Word) != 0) Fault("a misaligned read");
  Word word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

template <typename Word>
void Write(void* address, Word word) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Word) != 0) Fault("a misaligned write");
  std::memcpy(address, &word, sizeof word);
}

inline uint32_t RoundToBFloat16(float low, float high) {
  return c10::BFloat16(low).x | uint32_t{c10::BFloat16(high).x} << 16;
}

inline uint32_t RoundToFp8(float low, float high, bool is_e5m2) {
  const auto round = [&](float x) -> uint32_t {
    return is_e5m2 ? c10::Float8_e5m2(std::clamp(x, -57344.F, 57344.F)).x
                   : c10::Float8_e4m3fn(std::clamp(x, -448.F, 448.F)).x;
  };
  return round(low) | round(high) << 8;
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

uint32_t TransposeBlock(uint32_t pair);
void Mma(float* top, float* bottom, const uint32_t* a_top, const uint32_t* a_bottom,
         const uint32_t* b);

}  // namespace tessera::gpu::emulated
// NOLINTEND
