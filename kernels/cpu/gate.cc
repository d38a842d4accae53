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

HWY_INLINE Floats AtMost(Floats x, Floats limit) { return hn::IfThenElse(x > limit, limit, x); }

// The terms of the formula in kernels/gating.h, for one vector.
struct GateTerms {
  HWY_INLINE GateTerms(Gating gating, Floats gate, Floats values)
      : g(gate), z(gate), g_dz(gate), v(values) {
    if (gating == Gating::kGeluTanh) {
      z = g * hn::MulAdd(g * g, Splat(kGeluCubic), Splat(kGeluLinear));
      g_dz = g * hn::MulAdd(g * g, Splat(3 * kGeluCubic), Splat(kGeluLinear));
    } else if (gating == Gating::kClampedSilu) {
      const Floats limit = Splat(kClampLimit);
      g = AtMost(g, limit);
      z = g_dz = g * Splat(kClampedSlope);
      v = Splat(1) - AtMost(hn::Neg(AtMost(v, limit)), limit);
    }
  }

  Floats g;
  Floats z;
  Floats g_dz;  // g times the derivative of z.
  Floats v;
};

template <typename T>
void Forward(GatedRow<T> row, T* y) {
  ForEachChunk(row.width, [&](auto at) HWY_ATTR {
    const GateTerms in(row.gating, at.Load(row.gate), at.Load(row.values));
    const Floats open = Sigmoid(in.z) * Splat(row.scale);
    at.Store((row.gating == Gating::kSigmoid ? open : in.g * open) * in.v, y);
  });
}

template <typename T>
void Backward(GatedRow<T> row, const T* dy, T* dgate, T* dvalues) {
  const bool is_plain = row.gating == Gating::kSigmoid;
  ForEachChunk(row.width, [&](auto at) HWY_ATTR {
    const Floats gate = at.Load(row.gate);
    const Floats values = at.Load(row.values);
    const GateTerms in(row.gating, gate, values);
    // `shut` is 1 - sigmoid. A subtraction would lose the small gradient of a saturated gate.
    const Floats ratio = Exp(hn::Neg(hn::Abs(in.z)));
    const Floats larger = Splat(1) / (Splat(1) + ratio);
    const Floats sigmoid = hn::IfNegativeThenElse(in.z, ratio * larger, larger);
    const Floats shut = hn::IfNegativeThenElse(in.z, larger, ratio * larger);
    const Floats common = at.Load(dy) * sigmoid * Splat(row.scale);
    Floats of_gate = common * in.v * (is_plain ? shut : hn::MulAdd(in.g_dz, shut, Splat(1)));
    Floats of_values = is_plain ? common : common * in.g;
    if (row.gating == Gating::kClampedSilu) {
      of_gate = hn::IfThenZeroElse(gate > Splat(kClampLimit), of_gate);
      of_values = hn::IfThenZeroElse(hn::Abs(values) > Splat(kClampLimit), of_values);
    }
    at.Store(of_gate, dgate);
    at.Store(of_values, dvalues);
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
