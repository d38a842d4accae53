// Transposes that read and write whole packs. libtorch's copy moves an element at a time.
#include "kernels/cuda/pack.h"

namespace tessera::gpu::TESSERA_GPU_TARGET {
namespace {

template <typename T>
__global__ void TransposeKernel(Transpose k) {
  constexpr int kSide = Square::kSide;
  const auto [sample, number] =
      PlaceOf(blockIdx.x, (k.rows + kSide - 1) / kSide * ((k.columns + kSide - 1) / kSide));
  const T* const x = reinterpret_cast<const T*>(k.x) + sample * k.rows * k.columns;
  T* const y = reinterpret_cast<T*>(k.y) + sample * k.rows * k.columns;
  const Square square(k.rows, k.columns, number);
  Pack<T> packs[Square::kPacks] = {};
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    const Place at = square.Own(p);
    if (square.Has(p)) packs[p] = Pack<T>::Load(x + at.row * k.columns + at.column);
  }
  Square::Transpose(packs);
#pragma unroll
  for (int p = 0; p < Square::kPacks; ++p) {
    const Place at = square.Transposed().Own(p);
    if (square.Transposed().Has(p)) packs[p].Store(y + at.row * k.rows + at.column);
  }
}

// A thread moves 16 bytes of an element.
__global__ void TransposeVectorsKernel(Transpose k) {
  const auto [element, word] = PlaceOf(ThreadNumber(), k.element_bytes / 16);
  const auto [line, row] = PlaceOf(element, k.rows);
  const auto [sample, column] = PlaceOf(line, k.columns);
  if (sample >= k.batch) return;
  const int64_t source = (sample * k.rows + row) * k.columns + column;
  Write(k.y + ThreadNumber() * 16, Read<uint4>(k.x + source * k.element_bytes + word * 16));
}

}  // namespace

void Start(const Transpose& k, Stream stream) {
  if (k.element_bytes > 4) {
    const int64_t words = k.batch * k.rows * k.columns * k.element_bytes / 16;
    return Run(TransposeVectorsKernel, Blocks(words), kThreads, stream, k);
  }
  const auto wide = k.element_bytes == 2 ? TransposeKernel<BFloat16> : TransposeKernel<float>;
  Run(k.element_bytes == 1 ? TransposeKernel<uint8_t> : wide,
      Blocks(k.batch * Square::CountIn(k.rows, k.columns), 1), kThreads, stream, k);
}

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
