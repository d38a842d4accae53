#include "autograd/ops/kernels/swiglu.h"

#include "autograd/ops/kernels/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "autograd/ops/kernels/swiglu.cc"
#include <hwy/foreach_target.h>

#include "autograd/ops/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats Sigmoid(Floats x) { return Splat(1) / (Splat(1) + Exp(hn::Neg(x))); }

template <typename T>
void Forward(const T* gate, const T* up, int64_t count, T* y) {
  ForEachChunk(count, [&](auto at) HWY_ATTR {
    const Floats g = at.Load(gate);
    at.Store(g * Sigmoid(g) * at.Load(up), y);
  });
}

template <typename T>
void Backward(const T* dy, const T* gate, const T* up, int64_t count, T* dgate, T* dup) {
  ForEachChunk(count, [&](auto at) HWY_ATTR {
    const Floats g = at.Load(gate);
    const Floats sigmoid = Sigmoid(g);
    const Floats common = at.Load(dy) * sigmoid;
    at.Store(common * at.Load(up) * hn::MulAdd(g, Splat(1) - sigmoid, Splat(1)), dgate);
    at.Store(common * g, dup);
  });
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void SwiGlu(const T* gate, const T* up, int64_t count, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Forward<T>)(gate, up, count, y);
}

template <typename T>
void SwiGluBackward(const T* dy, const T* gate, const T* up, int64_t count, T* dgate, T* dup) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Backward<T>)(dy, gate, up, count, dgate, dup);
}

template decltype(SwiGlu<float>) SwiGlu<float>;
template decltype(SwiGlu<BFloat16>) SwiGlu<BFloat16>;
template decltype(SwiGluBackward<float>) SwiGluBackward<float>;
template decltype(SwiGluBackward<BFloat16>) SwiGluBackward<BFloat16>;

}  // namespace tessera::kernels
#endif
