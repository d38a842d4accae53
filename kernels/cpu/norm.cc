#include "kernels/cpu/norm.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void Forward(NormRows<T> in, const T* bias, float epsilon, T* y) {
  const float share = 1 / static_cast<float>(in.width);
  for (int64_t row = 0; row < in.rows; ++row, in.x += in.width, y += in.width) {
    Floats mean = Splat(0);
    if (in.centers) {
      ForEachChunk(in.width, [&](auto at) HWY_ATTR { mean = mean + at.Load(in.x); });
      mean = Splat(Sum(mean) * share);
    }
    Floats squares = Splat(0);
    ForEachChunk(in.width, [&](auto at) HWY_ATTR {
      const Floats value = at.Or(at.Load(in.x) - mean, Splat(0));
      squares = hn::MulAdd(value, value, squares);
    });
    const Floats scale = Splat(1 / std::sqrt(Sum(squares) * share + epsilon));
    in.statistics[2 * row] = hn::GetLane(mean);
    in.statistics[2 * row + 1] = hn::GetLane(scale);
    ForEachChunk(in.width, [&](auto at) HWY_ATTR {
      at.Store(hn::MulAdd((at.Load(in.x) - mean) * scale, at.Load(in.weight),
                          in.centers ? at.Load(bias) : Splat(0)),
               y);
    });
  }
}

// With n = (x - mean) * scale and g = dy * weight, dx = scale * (g - n * mean(g * n) - mean(g)).
// RMSNorm lacks the last term.
template <typename T>
void Backward(NormRows<T> in, const T* dy, const T* residual, T* dx, float* sums) {
  const float share = 1 / static_cast<float>(in.width);
  for (int64_t row = 0; row < in.rows; ++row, dy += in.width, in.x += in.width, dx += in.width) {
    const Floats mean = Splat(in.statistics[2 * row]);
    const Floats scale = Splat(in.statistics[2 * row + 1]);
    Floats dot = Splat(0);
    Floats total = Splat(0);
    ForEachChunk(in.width, [&](auto at) HWY_ATTR {
      const Floats gradient = at.Load(dy);
      const Floats product = gradient * ((at.Load(in.x) - mean) * scale);
      at.Store(at.Load(sums) + product, sums);
      dot = hn::MulAdd(product, at.Load(in.weight), dot);
      if (!in.centers) return;
      at.Store(at.Load(sums + in.width) + gradient, sums + in.width);
      total = hn::MulAdd(gradient, at.Load(in.weight), total);
    });
    dot = Splat(Sum(dot) * share);
    total = Splat(Sum(total) * share);
    ForEachChunk(in.width, [&](auto at) HWY_ATTR {
      const Floats own = hn::NegMulAdd((at.Load(in.x) - mean) * scale, dot,
                                       hn::MulSub(at.Load(dy), at.Load(in.weight), total));
      at.Store(hn::MulAdd(own, scale, residual ? at.Load(residual + row * in.width) : Splat(0)),
               dx);
    });
  }
}

template <typename T>
void Plus(const T* a, const T* b, int64_t count, T* sum) {
  ForEachChunk(count, [&](auto at) HWY_ATTR { at.Store(at.Load(a) + at.Load(b), sum); });
}

template <typename T>
void SumRows(const Matrix x, float* sums) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t row = 0; row < x.rows; ++row) {
    const T* const later = RowOf<T>(x, std::min(row + kRowsAhead, x.rows - 1));
    ForEachChunk(x.columns, [&](auto at) HWY_ATTR {
      __builtin_prefetch(later + at.begin);
      at.Store(at.Load(sums) + at.Load(RowOf<T>(x, row)), sums);
    });
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void Norm(const NormRows<T>& in, const T* bias, float epsilon, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Forward<T>)(in, bias, epsilon, y);
}

template <typename T>
void NormBackward(const NormRows<T>& in, const T* dy, const T* residual, T* dx, float* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Backward<T>)(in, dy, residual, dx, sums);
}

template <typename T>
void Add(const T* a, const T* b, int64_t count, T* sum) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Plus<T>)(a, b, count, sum);
}

template <typename T>
void AddRows(const Matrix& x, float* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(SumRows<T>)(x, sums);
}

template decltype(Norm<float>) Norm<float>;
template decltype(Norm<BFloat16>) Norm<BFloat16>;
template decltype(NormBackward<float>) NormBackward<float>;
template decltype(NormBackward<BFloat16>) NormBackward<BFloat16>;
template decltype(Add<float>) Add<float>;
template decltype(Add<BFloat16>) Add<BFloat16>;
template decltype(AddRows<float>) AddRows<float>;
template decltype(AddRows<BFloat16>) AddRows<BFloat16>;

}  // namespace tessera::kernels
#endif
