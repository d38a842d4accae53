#include "trainer/optimizer/spike_detector.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace tessera {

SpikeDetector::SpikeDetector(const SpikeOptions& options, at::Device device)
    : options_(options),
      recent_(at::zeros({options.window, 3}, at::device(device).dtype(at::kDouble))) {}

at::Tensor SpikeDetector::IsSpike(const at::Tensor& readings) const {
  const at::Tensor values = recent_.narrow(1, 0, 2);
  const at::Tensor is_known = recent_.narrow(1, 2, 1);
  const at::Tensor count = is_known.sum();
  const at::Tensor mean = values.sum(0) / count;
  const at::Tensor deviation = (((values - mean) * is_known).square().sum(0) / (count - 1)).sqrt();
  // This step counts towards half of the window.
  return (readings - mean).gt(deviation * options_.deviations).any() &
         count.ge(std::max<int64_t>(2, options_.window / 2 - 1));
}

void SpikeDetector::Add(const at::Tensor& readings) {
  recent_ = at::cat({recent_.slice(0, 1), at::constant_pad_nd(readings, {0, 1}, 1).unsqueeze(0)});
}

}  // namespace tessera
