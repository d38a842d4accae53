#include "kernels/cpu/rope.h"

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rope.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void Rotate(const T* x, const float* cos, const float* sin, float direction, int64_t heads,
            int64_t half, T* y) {
  ForEachChunk(half, [&](auto at) HWY_ATTR {
    const Floats c = at.Load(cos);
    const Floats s = at.Load(sin) * Splat(direction);
    for (int64_t head = 0; head < heads * 2 * half; head += 2 * half) {
      const Floats low = at.Load(x + head);
      const Floats high = at.Load(x + head + half);
      at.Store(hn::NegMulAdd(high, s, low * c), y + head);
      at.Store(hn::MulAdd(low, s, high * c), y + head + half);
    }
  });
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void Rope(const T* x, const float* cos, const float* sin, float direction, int64_t heads,
          int64_t half, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Rotate<T>)(x, cos, sin, direction, heads, half, y);
}

template decltype(Rope<float>) Rope<float>;
template decltype(Rope<BFloat16>) Rope<BFloat16>;

}  // namespace tessera::kernels
#endif
