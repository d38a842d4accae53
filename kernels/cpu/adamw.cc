#include "kernels/cpu/adamw.h"

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

float Squares(const float* x, int64_t count) {
  Floats sum = Splat(0);
  ForEachChunk(count, [&](auto at) HWY_ATTR {
    const Floats value = at.Load(x);
    sum = hn::MulAdd(value, value, sum);
  });
  return Sum(sum);
}

void Update(AdamWFactors factors, float gradient_scale, const float* gradient, int64_t count,
            float* weight, float* mean, float* mean_square) {
  ForEachChunk(count, [=](auto at) HWY_ATTR {
    const Floats g = at.Load(gradient) * Splat(gradient_scale);
    Floats m = at.Load(mean);
    Floats v = at.Load(mean_square);
    m = hn::MulAdd(g - m, Splat(factors.mean_rate), m);
    v = hn::MulAdd(hn::MulSub(g, g, v), Splat(factors.square_rate), v);
    const Floats divisor =
        hn::MulAdd(hn::Sqrt(v), Splat(factors.root_correction), Splat(factors.epsilon));
    at.Store(m, mean);
    at.Store(v, mean_square);
    at.Store(hn::NegMulAdd(m / divisor, Splat(factors.step_size),
                           at.Load(weight) * Splat(factors.shrink)),
             weight);
  });
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(Squares);
HWY_EXPORT(Update);

float SumOfSquares(const float* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(Squares)(x, count);
}

void AdamW(AdamWFactors factors, float gradient_scale, const float* gradient, int64_t count,
           float* weight, float* mean, float* mean_square) {
  HWY_DYNAMIC_DISPATCH(Update)(factors, gradient_scale, gradient, count, weight, mean, mean_square);
}

}  // namespace tessera::kernels
#endif
