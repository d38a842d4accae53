#include "autograd/fp8.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>

#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"

namespace tessera::fp8 {
namespace {

bool HasKernel(const at::Tensor& x) {
  return ops::Choose(ops::Op::kFp8Cast, Kernels::kFast, {x.device(), x.scalar_type(), 1}) ==
             ops::Form::kGpuKernel &&
         x.dim() > 0;
}

std::pair<at::Tensor, at::Tensor> Quantize(const at::Tensor& x, const at::Tensor& scale,
                                           at::ScalarType format, bool transposes) {
  if (!HasKernel(x) || x.numel() == 0) return {(x.detach() / scale).to(format).view(at::kByte), {}};
  const at::Tensor rows = ops::AsRows(x);
  const at::TensorOptions bytes = x.options().dtype(at::kByte);
  const at::Tensor quantized = at::empty(x.sizes(), bytes);
  const at::Tensor transposed =
      transposes && ops::IsAligned(rows) && rows.size(0) % gpu::kPackSize == 0
          ? at::empty({rows.size(1), rows.size(0)}, bytes).t()
          : at::Tensor();
  ops::Launch(gpu::Quantize{ops::MatrixOf(rows), ops::DataOf<float>(scale), format == kGradients,
                            ops::DataOf<uint8_t>(quantized), ops::DataOf<uint8_t>(transposed)},
              {rows, scale, quantized, transposed});
  return {quantized, transposed};
}

}  // namespace

at::Tensor AbsMax(const std::vector<at::Tensor>& tensors) {
  if (std::ranges::all_of(tensors, HasKernel)) {
    at::Tensor all = at::zeros({std::ssize(tensors)}, tensors.at(0).options().dtype(at::kFloat));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].numel() == 0) continue;
      const at::Tensor rows = ops::AsRows(tensors[i]);
      const at::Tensor own = all[static_cast<int64_t>(i)];
      ops::Launch(gpu::Amax{ops::MatrixOf(rows), ops::DataOf<float>(own)}, {rows, own});
    }
    return all;
  }
  std::vector<at::Tensor> largest;
  largest.reserve(tensors.size());
  for (const at::Tensor& x : tensors) {
    largest.push_back(x.numel() == 0 ? at::zeros({}, x.options()) : x.detach().abs().amax());
  }
  return at::stack(largest).to(at::kFloat);
}

// The formats' maxima are 1.75 * 2^8 and 1.75 * 2^15. Working on the bits is exact on every device.
at::Tensor Scales(const at::Tensor& largest, at::ScalarType format) {
  if (HasKernel(largest) && largest.dim() == 1 && largest.is_contiguous()) {
    constexpr int64_t kStride = 4;  // cuBLAS wants each scale at a multiple of 16 bytes.
    at::Tensor scales = at::empty({largest.numel(), kStride}, largest.options()).select(1, 0);
    ops::Launch(gpu::Fp8Scales{ops::DataOf<float>(largest), static_cast<int>(largest.numel()),
                               format == kGradients, ops::DataOf<float>(scales), kStride},
                {largest, scales});
    return scales;
  }
  constexpr double kSmallest = 1e-30;  // It keeps every scale a normal number.
  constexpr int32_t kCarryAbove175 = 0x001FFFFF;
  constexpr int32_t kExponent = 0x7F800000;
  const at::Tensor bits = largest.clamp_min(kSmallest).view(at::kInt);
  return ((bits + kCarryAbove175) & kExponent).view(at::kFloat) *
         (format == kValues ? 0x1p-8 : 0x1p-15);
}

at::Tensor Quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType format) {
  return Quantize(x, scale, format, /*transposes=*/false).first;
}

std::pair<at::Tensor, at::Tensor> QuantizeWithTranspose(const at::Tensor& x,
                                                        const at::Tensor& scale,
                                                        at::ScalarType format) {
  return Quantize(x, scale, format, /*transposes=*/true);
}

at::Tensor Dequantize(const at::Tensor& quantized, const at::Tensor& scale, at::ScalarType format,
                      at::ScalarType dtype) {
  return quantized.view(format).to(dtype).mul_(scale);
}

}  // namespace tessera::fp8
