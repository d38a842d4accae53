#include "kernels/cpu/gate.h"

#include <algorithm>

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

// Calls `body` with each chunk of each row, its gate and values, and the row's scale and index.
// The inputs are often narrow slices of a fused matmul, which the processor does not prefetch.
template <typename T, typename Body>
HWY_INLINE void ForEachGate(const GatedRows in, const Body& body) {
  const int64_t ahead = CeilDiv(1024, in.gate.columns);
  for (int64_t row = 0; row < in.gate.rows; ++row) {
    const Floats scale = Splat(in.scales != nullptr ? in.scales[row] : 1);
    const int64_t later = std::min(row + ahead, in.gate.rows - 1);
    ForEachChunk(in.gate.columns, [&](auto at) HWY_ATTR {
      __builtin_prefetch(RowOf<T>(in.gate, later) + at.begin);
      __builtin_prefetch(RowOf<T>(in.values, later) + at.begin);
      body(at, at.Load(RowOf<T>(in.gate, row)), at.Load(RowOf<T>(in.values, row)), scale, row);
    });
  }
}

template <typename T>
void Forward(const GatedRows& rows, const Matrix y) {
  const Gating gating = rows.gating;
  ForEachGate<T>(
      rows, [&](auto at, Floats gate, Floats values, Floats scale, int64_t row) HWY_ATTR {
        const GateTerms in(gating, gate, values);
        const Floats open = Sigmoid(in.z) * scale;
        at.Store((gating == Gating::kSigmoid ? open : in.g * open) * in.v, RowOf<T>(y, row));
      });
}

template <typename T>
void Backward(const GatedRows& rows, const Matrix dy, const Matrix dgate, const Matrix dvalues) {
  const Gating gating = rows.gating;
  const bool is_plain = gating == Gating::kSigmoid;
  ForEachGate<T>(
      rows, [&](auto at, Floats gate, Floats values, Floats scale, int64_t row) HWY_ATTR {
        const GateTerms in(gating, gate, values);
        // `shut` is 1 - sigmoid. A subtraction would lose the small gradient of a saturated gate.
        const Floats ratio = Exp(hn::Neg(hn::Abs(in.z)));
        const Floats larger = Splat(1) / (Splat(1) + ratio);
        const Floats sigmoid = hn::IfNegativeThenElse(in.z, ratio * larger, larger);
        const Floats shut = hn::IfNegativeThenElse(in.z, larger, ratio * larger);
        const Floats common = at.Load(RowOf<T>(dy, row)) * sigmoid * scale;
        Floats of_gate = common * in.v * (is_plain ? shut : hn::MulAdd(in.g_dz, shut, Splat(1)));
        Floats of_values = is_plain ? common : common * in.g;
        if (gating == Gating::kClampedSilu) {
          of_gate = hn::IfThenZeroElse(gate > Splat(kClampLimit), of_gate);
          of_values = hn::IfThenZeroElse(hn::Abs(values) > Splat(kClampLimit), of_values);
        }
        at.Store(of_gate, RowOf<T>(dgate, row));
        at.Store(of_values, RowOf<T>(dvalues, row));
      });
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT_T(FloatForward, Forward<float>);
HWY_EXPORT_T(BFloat16Forward, Forward<BFloat16>);
HWY_EXPORT_T(FloatBackward, Backward<float>);
HWY_EXPORT_T(BFloat16Backward, Backward<BFloat16>);

void Gate(const GatedRows& in, const Matrix& y) {
  (y.is_bfloat16 ? HWY_DYNAMIC_POINTER_T(BFloat16Forward) : HWY_DYNAMIC_POINTER_T(FloatForward))(in,
                                                                                                 y);
}

void GateBackward(const GatedRows& in, const Matrix& dy, const Matrix& dgate,
                  const Matrix& dvalues) {
  (dy.is_bfloat16 ? HWY_DYNAMIC_POINTER_T(BFloat16Backward) : HWY_DYNAMIC_POINTER_T(FloatBackward))(
      in, dy, dgate, dvalues);
}

}  // namespace tessera::kernels
#endif
