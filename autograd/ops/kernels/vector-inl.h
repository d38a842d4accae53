// What the kernels share: float32 vectors, and a loop over them that handles the tail. Highway
// includes this file once for each instruction set, hence the unusual guard.
#if defined(TESSERA_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_VECTOR_INL_H_
#undef TESSERA_VECTOR_INL_H_
#else
#define TESSERA_VECTOR_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float Sum(Floats values) { return hn::ReduceSum(kFloats, values); }

// Highway's own is undefined for large arguments, so this saturates there. A NaN stays one.
HWY_INLINE Floats Exp(Floats x) {
  const Floats result = hn::Exp(kFloats, hn::Clamp(x, Splat(-110), Splat(88)));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// One vector's worth of an array, or the shorter rest of it, whose missing lanes load as zeros.
template <bool kWhole>
struct Chunk {
  template <typename T>
  HWY_INLINE Floats Load(const T* array) const {
    const hn::Rebind<T, hn::ScalableTag<float>> tag;
    const auto values =
        kWhole ? hn::LoadU(tag, array + begin) : hn::LoadN(tag, array + begin, size);
    if constexpr (std::is_same_v<T, float>) {
      return values;
    } else {
      return hn::PromoteTo(kFloats, values);
    }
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
