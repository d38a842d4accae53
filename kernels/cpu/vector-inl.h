// What the kernels share: float32 vectors, and a loop over them that handles the tail. Highway
// includes this file once for each instruction set, hence the unusual guard.
#if defined(TESSERA_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_VECTOR_INL_H_
#undef TESSERA_VECTOR_INL_H_
#else
#define TESSERA_VECTOR_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float Sum(Floats values) { return hn::ReduceSum(kFloats, values); }

// exp(x), accurate to 3 ulp, in half the instructions of Highway's own. It saturates for large
// arguments, and flushes results below 1e-30 to 0, so that multiplying by the result makes no slow
// denormals. NaN stays NaN.
HWY_INLINE Floats Exp(Floats x) {
  x = hn::IfThenElse(x > Splat(88), Splat(88), x);
  // x = n ln 2 + r. Adding `rounder` rounds n to an integer, and leaves its biased exponent in the
  // low bits.
  const Floats rounder = Splat(0x1.8p23F + 127);
  const Floats exponent = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
  const Floats n = exponent - rounder;
  constexpr float kHighLn2 = 355.0F / 512;  // So short that its product with n is exact.
  const Floats r = hn::NegMulAdd(n, Splat(static_cast<float>(std::numbers::ln2 - kHighLn2)),
                                 hn::NegMulAdd(n, Splat(kHighLn2), x));
  Floats series = Splat(1.0F / 720);
  HWY_UNROLL(6)
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, Splat(term));
  }
  const auto bits = hn::BitCast(hn::RebindToUnsigned<decltype(kFloats)>(), exponent);
  return hn::IfThenZeroElse(x < Splat(-69), series * hn::BitCast(kFloats, hn::ShiftLeft<23>(bits)));
}

template <typename Tag, typename Vector>
HWY_INLINE hn::Vec<Tag> Widen(Tag floats, Vector values) {
  if constexpr (std::is_same_v<hn::TFromV<Vector>, float>) {
    return values;
  } else {
    return hn::PromoteTo(floats, values);
  }
}

template <typename T>
HWY_INLINE T* RowOf(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<T*>(matrix.data) + row * matrix.row_stride;
}

// One vector's worth of an array, or the array's shorter tail, whose missing lanes load as zeros.
template <bool kWhole>
struct Chunk {
  template <typename T>
  HWY_INLINE Floats Load(const T* array) const {
    const hn::Rebind<T, hn::ScalableTag<float>> tag;
    return Widen(kFloats,
                 kWhole ? hn::LoadU(tag, array + begin) : hn::LoadN(tag, array + begin, size));
  }

  template <typename T>
  HWY_INLINE void Store(Floats values, T* array) const {
    const hn::Rebind<T, hn::ScalableTag<float>> tag;
    hn::Vec<decltype(tag)> rounded;
    if constexpr (std::is_same_v<T, float>) {
      rounded = values;
    } else {
      rounded = hn::DemoteTo(tag, values);
    }
    kWhole ? hn::StoreU(rounded, tag, array + begin)
           : hn::StoreN(rounded, tag, array + begin, size);
  }

  // `values`, with `filler` in the missing lanes.
  HWY_INLINE Floats Or(Floats values, Floats filler) const {
    return kWhole ? values : hn::IfThenElse(hn::FirstN(kFloats, size), values, filler);
  }

  HWY_INLINE int64_t count() const { return static_cast<int64_t>(size); }

  int64_t begin;
  size_t size;
};

template <typename Body>
HWY_INLINE void ForEachChunk(int64_t count, const Body& body) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kFloats));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) body(Chunk<true>{i, hn::Lanes(kFloats)});
  if (i < count) body(Chunk<false>{i, static_cast<size_t>(count - i)});
}

}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
