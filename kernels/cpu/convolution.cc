#include "kernels/cpu/convolution.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/convolution.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

// The inputs of one token.
template <typename T>
struct Window {
  Window(const ConvolvedRows& in, int64_t token)
      : x(reinterpret_cast<const T*>(in.x.At(token))),
        weights(reinterpret_cast<const float*>(in.weights.data)),
        stride(in.x.row_stride),
        channels(in.x.columns),
        reach(in.reach[token]) {}

  template <typename At>
  HWY_INLINE Floats Sum(At at) const {
    Floats sum = Splat(0);
    for (int64_t lag = 0; lag <= reach; ++lag) {
      sum = hn::MulAdd(at.Load(weights + lag * channels), at.Load(x - lag * stride), sum);
    }
    return sum;
  }

  const T* x;
  const float* weights;
  int64_t stride;
  int64_t channels;
  int64_t reach;
};

// 1 - sigmoid is not taken by a subtraction, which would lose a saturated gate's small gradient.
HWY_INLINE Floats SlopeOfSilu(Floats z) {
  const Floats ratio = Exp(hn::Neg(hn::Abs(z)));
  const Floats larger = Splat(1) / (Splat(1) + ratio);
  return hn::IfNegativeThenElse(z, ratio * larger, larger) *
         hn::MulAdd(z, hn::IfNegativeThenElse(z, larger, ratio * larger), Splat(1));
}

void ConvolutionForward(const ConvolvedRows& in, Range tokens, const Matrix& y) {
  WithData(y, [&]<typename T>(T* first) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      const Window<T> window(in, t);
      T* const row = first + t * y.row_stride;
      ForEachChunk(window.channels, [&](auto at) HWY_ATTR {
        const Floats z = window.Sum(at);
        at.Store(z / (Splat(1) + Exp(hn::Neg(z))), row);
      });
    }
  });
}

// `dsums` has room for the gradients of the sums of these tokens, and of those that reach back to
// them.
template <typename T>
void BackwardOfBlock(const ConvolvedRows& in, Range tokens, const Matrix& dy, const Matrix& dx,
                     float* dweights, float* dsums) {
  const int64_t channels = in.x.columns;
  const int64_t end = std::min(in.x.rows, tokens.end + in.weights.rows - 1);
  for (int64_t t = tokens.begin; t < end; ++t) {
    const Window<T> window(in, t);
    const T* const given = reinterpret_cast<const T*>(dy.At(t));
    float* const own = dsums + (t - tokens.begin) * channels;
    const int64_t lags = t < tokens.end ? window.reach + 1 : 0;
    ForEachChunk(channels, [&](auto at) HWY_ATTR {
      const Floats dsum = at.Load(given) * SlopeOfSilu(window.Sum(at));
      at.Store(dsum, own);
      for (int64_t lag = 0; lag < lags; ++lag) {
        float* const total = dweights + lag * channels;
        at.Store(hn::MulAdd(dsum, at.Load(window.x - lag * window.stride), at.Load(total)), total);
      }
    });
  }
  const auto* const weights = reinterpret_cast<const float*>(in.weights.data);
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    const int64_t lags = std::min(in.weights.rows, end - t);
    const int64_t* const reach = in.reach + t;
    const float* const own = dsums + (t - tokens.begin) * channels;
    T* const row = reinterpret_cast<T*>(dx.At(t));
    ForEachChunk(channels, [&](auto at) HWY_ATTR {
      Floats sum = Splat(0);
      for (int64_t lag = 0; lag < lags; ++lag) {
        if (reach[lag] < lag) continue;
        sum = hn::MulAdd(at.Load(weights + lag * channels), at.Load(own + lag * channels), sum);
      }
      at.Store(sum, row);
    });
  }
}

void ConvolutionBackward(const ConvolvedRows& in, Range tokens, const Matrix& dy, const Matrix& dx,
                         float* dweights) {
  constexpr int64_t kTokensInCache = 32;
  float* const dsums = Scratch((kTokensInCache + in.weights.rows) * in.x.columns);
  for (const Range block : Chunks(tokens, kTokensInCache)) {
    if (dx.is_bfloat16) {
      BackwardOfBlock<BFloat16>(in, block, dy, dx, dweights, dsums);
    } else {
      BackwardOfBlock<float>(in, block, dy, dx, dweights, dsums);
    }
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(ConvolutionForward);
HWY_EXPORT(ConvolutionBackward);

void Convolve(const ConvolvedRows& in, Range tokens, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(ConvolutionForward)(in, tokens, y);
}

void ConvolveBackward(const ConvolvedRows& in, Range tokens, const Matrix& dy, const Matrix& dx,
                      float* dweights) {
  HWY_DYNAMIC_DISPATCH(ConvolutionBackward)(in, tokens, dy, dx, dweights);
}

}  // namespace tessera::kernels
#endif
