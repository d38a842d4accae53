#include "autograd/fp8.h"

#include <ATen/ATen.h>

#include <cstdint>

namespace tessera::fp8 {

at::Tensor Largest(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> largest;
  largest.reserve(tensors.size());
  for (const at::Tensor& x : tensors) {
    largest.push_back(x.numel() == 0 ? at::zeros({}, x.options()) : x.detach().abs().amax());
  }
  return at::stack(largest).to(at::kFloat);
}

// The formats end at 1.75 * 2^8 and 1.75 * 2^15. Working on the bits is exact on every device.
at::Tensor Scales(const at::Tensor& largest, at::ScalarType format) {
  constexpr double kSmallest = 1e-30;  // It keeps every scale a normal number.
  constexpr int32_t kCarryAbove175 = 0x001FFFFF;
  constexpr int32_t kExponent = 0x7F800000;
  const at::Tensor bits = largest.clamp_min(kSmallest).view(at::kInt);
  return ((bits + kCarryAbove175) & kExponent).view(at::kFloat) *
         (format == kValues ? 0x1p-8 : 0x1p-15);
}

at::Tensor Encode(const at::Tensor& x, const at::Tensor& scale, at::ScalarType format) {
  return (x.detach() / scale).to(format).view(at::kByte);
}

at::Tensor Decode(const at::Tensor& codes, const at::Tensor& scale, at::ScalarType format,
                  at::ScalarType dtype) {
  return codes.view(format).to(dtype).mul_(scale);
}

}  // namespace tessera::fp8
