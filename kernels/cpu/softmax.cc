#include "kernels/cpu/softmax.h"

#include <cmath>
#include <limits>

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/softmax.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void Forward(const T* logits, const int64_t* targets, int64_t rows, int64_t classes,
             float* statistics) {
  for (int64_t row = 0; row < rows; ++row, logits += classes) {
    Floats most = Splat(std::numeric_limits<float>::lowest());
    ForEachChunk(classes,
                 [&](auto at) HWY_ATTR { most = hn::Max(most, at.Or(at.Load(logits), most)); });
    const float shift = hn::ReduceMax(kFloats, most);
    Floats sum = Splat(0);
    ForEachChunk(classes, [&](auto at) HWY_ATTR {
      sum = sum + at.Or(Exp(at.Load(logits) - Splat(shift)), Splat(0));
    });
    const int64_t target = targets[row];
    statistics[2 * row] = shift + std::log(Sum(sum));
    statistics[2 * row + 1] =
        target >= 0 && target < classes ? hwy::ConvertScalarTo<float>(logits[target]) : 0;
  }
}

template <typename T>
void Backward(const float* grads, const T* logits, const int64_t* targets, const float* statistics,
              int64_t rows, int64_t classes, T* dlogits) {
  for (int64_t row = 0; row < rows; ++row, logits += classes, dlogits += classes) {
    const auto softmax = [&](auto at) HWY_ATTR {
      return Splat(grads[2 * row]) * Exp(at.Load(logits) - Splat(statistics[2 * row]));
    };
    const bool is_here = targets[row] >= 0 && targets[row] < classes;
    const Chunk<false> target{is_here ? targets[row] : 0, 1};
    const Floats chosen = softmax(target) + Splat(grads[2 * row + 1]);
    ForEachChunk(classes, [&](auto at) HWY_ATTR { at.Store(softmax(at), dlogits); });
    if (is_here) target.Store(chosen, dlogits);
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void SoftmaxStatistics(const T* logits, const int64_t* targets, int64_t rows, int64_t classes,
                       float* statistics) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Forward<T>)(logits, targets, rows, classes, statistics);
}

template <typename T>
void SoftmaxStatisticsBackward(const float* grads, const T* logits, const int64_t* targets,
                               const float* statistics, int64_t rows, int64_t classes, T* dlogits) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Backward<T>)(grads, logits, targets, statistics, rows, classes,
                                                 dlogits);
}

template decltype(SoftmaxStatistics<float>) SoftmaxStatistics<float>;
template decltype(SoftmaxStatistics<BFloat16>) SoftmaxStatistics<BFloat16>;
template decltype(SoftmaxStatisticsBackward<float>) SoftmaxStatisticsBackward<float>;
template decltype(SoftmaxStatisticsBackward<BFloat16>) SoftmaxStatisticsBackward<BFloat16>;

}  // namespace tessera::kernels
#endif
