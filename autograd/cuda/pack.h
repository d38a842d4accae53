// How the threads of a kernel share a matrix: each takes a pack of adjacent elements, which is 16
// bytes where the addresses allow it, and otherwise one element.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

#include "autograd/cuda/kernels.h"

namespace tessera::gpu {

inline constexpr int kThreads = 256;

// On at least so many threads, in blocks of kThreads. kernels_test.cc has a form for the CPU.
template <typename Arguments>
void Run(void (*kernel)(Arguments), int64_t threads, cudaStream_t stream, const Arguments& k);

#ifdef __CUDACC__
template <typename Arguments>
void Run(void (*kernel)(Arguments), int64_t threads, cudaStream_t stream, const Arguments& k) {
  kernel<<<static_cast<unsigned>((threads + kThreads - 1) / kThreads), kThreads, 0, stream>>>(k);
}
#endif

__device__ inline int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

struct Place {
  int64_t row;
  int64_t column;
};

template <typename T, int kCount>
class Pack {
 public:
  static constexpr int kSize = kCount;

  // This thread's, if rows have so many `columns`. It may lie below the last row.
  __device__ static Place Own(int64_t columns) {
    const int64_t first = ThreadNumber() * kSize;
    return {first / columns, first % columns};
  }

  __device__ static T* At(const Matrix& x, Place place) {
    return reinterpret_cast<T*>(x.data) + place.row * x.row_stride + place.column;
  }

  __device__ static Pack Load(const Matrix& x, Place place) {
    const Stored stored = *reinterpret_cast<const Stored*>(At(x, place));
    Pack pack;
    for (int i = 0; i < kSize; ++i) pack[i] = stored.values[i];
    return pack;
  }

  __device__ void Store(const Matrix& x, Place place) const {
    Stored stored;
    for (int i = 0; i < kSize; ++i) stored.values[i] = values_[i];
    *reinterpret_cast<Stored*>(At(x, place)) = stored;
  }

  __device__ float& operator[](int i) { return values_[i]; }

 private:
  struct alignas(sizeof(T) * kSize) Stored {
    T values[kSize];  // NOLINT(modernize-avoid-c-arrays): for device code.
  };

  float values_[kSize];  // NOLINT(modernize-avoid-c-arrays): for device code.
};

// Calls `body` with the widest pack that suits the matrices, and divides `columns`.
template <typename Body>
void WithPack(std::initializer_list<Matrix> matrices, int64_t columns, const Body& body) {
  const Matrix& first = *matrices.begin();
  uint64_t bytes = columns * first.element_bytes();
  for (const Matrix& x : matrices) {
    bytes |= reinterpret_cast<uintptr_t>(x.data) | x.row_stride * x.element_bytes();
  }
  if (bytes % 16 == 0) {
    first.is_bfloat16 ? body(Pack<nv_bfloat16, 8>()) : body(Pack<float, 4>());
  } else {
    first.is_bfloat16 ? body(Pack<nv_bfloat16, 1>()) : body(Pack<float, 1>());
  }
}

}  // namespace tessera::gpu
