// The two numbers a row that ops::SoftmaxStatistics describes, for `rows` rows of `classes` logits.
#pragma once

#include <cstdint>

namespace tessera::kernels {

template <typename T>
void SoftmaxStatistics(const T* logits, const int64_t* targets, int64_t rows, int64_t classes,
                       float* statistics);

// `dlogits` may be `logits`.
template <typename T>
void SoftmaxStatisticsBackward(const float* grads, const T* logits, const int64_t* targets,
                               const float* statistics, int64_t rows, int64_t classes, T* dlogits);

}  // namespace tessera::kernels
