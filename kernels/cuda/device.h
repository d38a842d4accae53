// The only kernel code that needs nvcc: the launch, and wrappers of single instructions.
// tests/support/fake_gpu/emulator.h defines the same names for a CPU.
#pragma once

#include <cstdint>

#include "kernels/cuda/start.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime_api.h>

namespace tessera::gpu::native {

template <typename Arguments>
void Run(void (*kernel)(Arguments), dim3 blocks, int threads, Stream stream, const Arguments& k) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(k);
}

// One access to memory, whose address must be a multiple of the word's size.
template <typename Word>
__device__ Word Read(const void* address) {
  return *static_cast<const Word*>(address);
}

template <typename Word>
__device__ void Write(void* address, Word word) {
  *static_cast<Word*>(address) = word;
}

// These two round a pair of floats and pack the results, with `low` in the low bits.
__device__ inline uint32_t RoundToBFloat16(float low, float high) {
  const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint32_t RoundToFp8(float low, float high, bool is_e5m2) {
  return is_e5m2 ? __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2)
                 : __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Transposes an 8 x 8 block of bfloat16 across a warp. Lane l holds columns 2 * (l % 4) and 2 * (l
// % 4) + 1 of row l / 4.
__device__ inline uint32_t TransposeBlock(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// One tensor-core matmul, on 8 x 8 blocks laid out as for TransposeBlock: top += a_top[0] b[0]^T +
// a_top[1] b[1]^T, and likewise for `bottom`.
__device__ inline void Mma(float* top, float* bottom, const uint32_t* a_top,
                           const uint32_t* a_bottom, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
      : "r"(a_top[0]), "r"(a_bottom[0]), "r"(a_top[1]), "r"(a_bottom[1]), "r"(b[0]), "r"(b[1]));
}

}  // namespace tessera::gpu::native
#endif
