#include "kernels/cpu/gate.h"

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gate.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats Sigmoid(Floats x) { return Splat(1) / (Splat(1) + Exp(hn::Neg(x))); }

template <typename T>
void Forward(GatedRow<T> row, T* y) {
  ForEachChunk(row.width, [&](auto at) HWY_ATTR {
    const Floats g = at.Load(row.gate);
    const Floats open = Sigmoid(g) * Splat(row.scale);
    at.Store((row.is_swiglu ? g * open : open) * at.Load(row.values), y);
  });
}

template <typename T>
void Backward(GatedRow<T> row, const T* dy, T* dgate, T* dvalues) {
  ForEachChunk(row.width, [&](auto at) HWY_ATTR {
    const Floats g = at.Load(row.gate);
    // `shut` is 1 - sigmoid. A subtraction would lose the small gradient of a saturated gate.
    const Floats ratio = Exp(hn::Neg(hn::Abs(g)));
    const Floats larger = Splat(1) / (Splat(1) + ratio);
    const Floats sigmoid = hn::IfNegativeThenElse(g, ratio * larger, larger);
    const Floats shut = hn::IfNegativeThenElse(g, larger, ratio * larger);
    const Floats common = at.Load(dy) * sigmoid * Splat(row.scale);
    at.Store(common * at.Load(row.values) * (row.is_swiglu ? hn::MulAdd(g, shut, Splat(1)) : shut),
             dgate);
    at.Store(row.is_swiglu ? common * g : common, dvalues);
  });
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void Gate(const GatedRow<T>& row, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Forward<T>)(row, y);
}

template <typename T>
void GateBackward(const GatedRow<T>& row, const T* dy, T* dgate, T* dvalues) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Backward<T>)(row, dy, dgate, dvalues);
}

template decltype(Gate<float>) Gate<float>;
template decltype(Gate<BFloat16>) Gate<BFloat16>;
template decltype(GateBackward<float>) GateBackward<float>;
template decltype(GateBackward<BFloat16>) GateBackward<BFloat16>;

}  // namespace tessera::kernels
#endif
