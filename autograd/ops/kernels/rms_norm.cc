#include "autograd/ops/kernels/rms_norm.h"

#include <cmath>

#include "autograd/ops/kernels/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "autograd/ops/kernels/rms_norm.cc"
#include <hwy/foreach_target.h>

#include "autograd/ops/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void Forward(const T* x, const T* weight, float epsilon, int64_t rows, int64_t width, T* y,
             float* scales) {
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    Floats squares = Splat(0);
    ForEachChunk(width, [&](auto at) HWY_ATTR {
      const Floats value = at.Load(x);
      squares = hn::MulAdd(value, value, squares);
    });
    scales[row] = 1 / std::sqrt(Sum(squares) / static_cast<float>(width) + epsilon);
    const Floats scale = Splat(scales[row]);
    ForEachChunk(width,
                 [&](auto at) HWY_ATTR { at.Store(at.Load(x) * scale * at.Load(weight), y); });
  }
}

// With n = x * scale and g = dy * weight, dx = scale * (g - n * mean(g * n)).
template <typename T>
void Backward(const T* dy, const T* x, const T* weight, const float* scales, int64_t rows,
              int64_t width, T* dx, float* dweight) {
  for (int64_t row = 0; row < rows; ++row, dy += width, x += width, dx += width) {
    const Floats scale = Splat(scales[row]);
    Floats dot = Splat(0);
    ForEachChunk(width, [&](auto at) HWY_ATTR {
      const Floats product = at.Load(dy) * (at.Load(x) * scale);
      at.Store(at.Load(dweight) + product, dweight);
      dot = hn::MulAdd(product, at.Load(weight), dot);
    });
    const Floats mean = Splat(Sum(dot) / static_cast<float>(width));
    ForEachChunk(width, [&](auto at) HWY_ATTR {
      at.Store(scale * hn::NegMulAdd(at.Load(x) * scale, mean, at.Load(dy) * at.Load(weight)), dx);
    });
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void RmsNorm(const T* x, const T* weight, float epsilon, int64_t rows, int64_t width, T* y,
             float* scales) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Forward<T>)(x, weight, epsilon, rows, width, y, scales);
}

template <typename T>
void RmsNormBackward(const T* dy, const T* x, const T* weight, const float* scales, int64_t rows,
                     int64_t width, T* dx, float* dweight) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Backward<T>)(dy, x, weight, scales, rows, width, dx, dweight);
}

template decltype(RmsNorm<float>) RmsNorm<float>;
template decltype(RmsNorm<BFloat16>) RmsNorm<BFloat16>;
template decltype(RmsNormBackward<float>) RmsNormBackward<float>;
template decltype(RmsNormBackward<BFloat16>) RmsNormBackward<BFloat16>;

}  // namespace tessera::kernels
#endif
