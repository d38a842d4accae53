// The CPU kernels of ops::SoftmaxStatistics. For `logits` [rows, classes], `statistics` [rows, 2]
// holds each row's log-sum-exp and its target's logit, which is 0 for a target outside the classes.
#pragma once

#include <cstdint>

namespace tessera::kernels {

template <typename T>
void SoftmaxStatistics(const T* logits, const int64_t* targets, int64_t rows, int64_t classes,
                       float* statistics);

// `grads` [rows, 2] is the gradient of the statistics. `dlogits` may alias `logits`.
template <typename T>
void SoftmaxStatisticsBackward(const float* grads, const T* logits, const int64_t* targets,
                               const float* statistics, int64_t rows, int64_t classes, T* dlogits);

}  // namespace tessera::kernels
