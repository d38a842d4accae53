// Quantizes bfloat16 or float32 to fp8 in two passes: one finds the maximum magnitude, and one
// scales, rounds and writes both the matrix and its transpose.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

constexpr int kAmaxPacks = 8;  // The packs that each thread reads.

// Magnitudes are compared as integers, so NaN compares above every number.
template <typename P>
__global__ void AmaxKernel(Amax k) {
  uint32_t most = 0;
#pragma unroll
  for (int p = 0; p < kAmaxPacks; ++p) {
    const int64_t number = (int64_t{blockIdx.x} * kAmaxPacks + p) * kThreads + threadIdx.x;
    const Place at = PlaceOf(number * P::kSize, k.x.columns);
    const P x = at.row < k.x.rows ? P::Load(k.x, at) : P{};
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) most = umax(most, __float_as_uint(x[i]) & 0x7FFFFFFF);
  }
  for (int step = 1; step < kWarpSize; step *= 2)
    most = umax(most, __shfl_xor_sync(~0U, most, step));
  auto* const largest = reinterpret_cast<uint32_t*>(k.largest);
  if (threadIdx.x % kWarpSize == 0 && most > *largest) atomicMax(largest, most);
}

// The largest finite values are 1.75 * 2^8 in e4m3 and 1.75 * 2^15 in e5m2.
__global__ void Fp8ScalesKernel(Fp8Scales k) {
  const int64_t i = ThreadNumber();
  if (i >= k.count) return;
  const uint32_t bits = __float_as_uint(k.largest[i] < 1e-30F ? 1e-30F : k.largest[i]);
  k.scales[i * k.stride] =
      __uint_as_float((bits + 0x001FFFFF) & 0x7F800000) * (k.is_e5m2 ? 0x1p-15F : 0x1p-8F);
}

template <typename P>
__device__ Pack<uint8_t> Quantized(const Quantize& k, Place at) {
  const float factor = 1 / *k.scale;
  const P x = P::Load(k.x, at);
  Pack<uint8_t> bytes;
#pragma unroll
  for (int i = 0; i < P::kSize; i += 2) {
    const uint32_t two = RoundToFp8(x[i] * factor, x[(i + 1) % P::kSize] * factor, k.is_e5m2);
    bytes[i] = __uint_as_float(two & 0xFF);
    bytes[i + 1] = __uint_as_float(two >> 8);
  }
  return bytes;
}

template <typename P>
__global__ void QuantizeKernel(Quantize k) {
  const Place at = P::Own(k.x.columns);
  if (at.row >= k.x.rows) return;
  uint8_t* const target = k.values + at.row * k.x.columns + at.column;
  if constexpr (P::kSize == 1) {
    *target = static_cast<uint8_t>(__float_as_uint(Quantized<P>(k, at)[0]));
  } else {
    Quantized<P>(k, at).Store(target);
  }
}

template <typename P>
__global__ void TransposingQuantizeKernel(Quantize k) {
  const Square square(k.x.rows, k.x.columns, blockIdx.x);
  Pack<uint8_t> packs[Square::kPacks] = {};
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    if (square.Has(p)) packs[p] = Quantized<P>(k, square.Own(p));
  }
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    const Place at = square.Own(p);
    if (square.Has(p)) packs[p].Store(k.values + at.row * k.x.columns + at.column);
  }
  Square::Transpose(packs);
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    const Place at = square.Transposed().Own(p);
    if (square.Transposed().Has(p)) packs[p].Store(k.transposed + at.row * k.x.rows + at.column);
  }
}

}  // namespace

void Start(const Amax& k, Stream stream) {
  WithPack({k.x}, k.x.columns, [&]<typename P>(P) {
    Run(AmaxKernel<P>, Blocks(k.x.rows * k.x.columns / P::kSize, kThreads * kAmaxPacks), kThreads,
        stream, k);
  });
}

void Start(const Fp8Scales& k, Stream stream) {
  Run(Fp8ScalesKernel, Blocks(k.count), kThreads, stream, k);
}

void Start(const Quantize& k, Stream stream) {
  if (k.transposed != nullptr) {
    return WithWholePack(k.x, [&]<typename P>(P) {
      Run(TransposingQuantizeKernel<P>, Square::CountIn(k.x.rows, k.x.columns), kThreads, stream,
          k);
    });
  }
  WithPack({k.x}, k.x.columns, [&]<typename P>(P) {
    Run(QuantizeKernel<P>, Blocks(k.x.rows * k.x.columns / P::kSize), kThreads, stream, k);
  });
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
