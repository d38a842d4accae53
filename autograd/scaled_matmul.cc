#include "autograd/scaled_matmul.h"

#include <ATen/ATen.h>

#include <tuple>
#include <utility>

#include "autograd/fp8.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/matmul.h"

namespace tessera {
namespace {

using ops::AsMatrix;

// A GPU's fp8 matmul needs every size to be a multiple of this.
constexpr int64_t kMultiple = 16;

at::Tensor RowMajor(const ScaledTensor& x) {
  if (x.values.is_contiguous()) return x.values;
  if (x.other_order.defined() && x.other_order.is_contiguous()) return x.other_order;
  if (!x.values.t().is_contiguous()) return x.values.contiguous();
  return ops::Transpose(x.values.t().unsqueeze(0), Kernels::kFast)[0];
}

// Returns `x` row-major and padded to multiples of kMultiple. A zero byte is 0 in both fp8 formats.
at::Tensor Aligned(const ScaledTensor& x) {
  const at::Tensor quantized = RowMajor(x);
  const int64_t rows = RoundUp(quantized.size(0), kMultiple) - quantized.size(0);
  const int64_t columns = RoundUp(quantized.size(1), kMultiple) - quantized.size(1);
  return (rows + columns == 0 ? quantized : at::constant_pad_nd(quantized, {0, columns, 0, rows}))
      .view(x.format);
}

bool IsAligned(const at::Tensor& x) { return x.storage_offset() * x.element_size() % 16 == 0; }

// Sets the contiguous `target`, or adds to it.
void MultiplyQuantized(const ScaledTensor& a, const ScaledTensor& b, at::Tensor target, bool add,
                       at::ScalarType dtype) {
  if (a.values.numel() == 0 || b.values.numel() == 0) {
    if (!add) target.zero_();
    return;
  }
  const at::Tensor left = Aligned(a);
  const at::Tensor right = Aligned(b.Transposed()).t();
  const auto scale = [](const ScaledTensor& x) {
    return IsAligned(x.scale) ? x.scale : x.scale.clone();
  };
  if (!add && ops::IsOnGpu(target) && IsAligned(target) &&
      target.sizes().equals({left.size(0), right.size(1)})) {
    at::_scaled_mm_out(target, left, right, scale(a), scale(b), /*bias=*/{}, /*scale_result=*/{},
                       target.scalar_type());
    return;
  }
  const at::Tensor product =
      at::_scaled_mm(left, right, scale(a), scale(b), /*bias=*/{}, /*scale_result=*/{}, dtype)
          .narrow(0, 0, target.size(0))
          .narrow(1, 0, target.size(1));
  add ? target.add_(product) : target.copy_(product);
}

}  // namespace

ScaledMatmul::ScaledMatmul(MatmulOptions options, const at::Tensor& x)
    : options_(std::move(options)),
      dtype_(ops::MultipliesByKernel(x, options_.kernels) ? at::kFloat : x.scalar_type()),
      multiplies_quantized_(
          ops::Choose(ops::Op::kFp8Matmul, options_.kernels, {x.device(), x.scalar_type(), 1}) !=
          ops::Form::kReference) {}

at::Tensor ScaledMatmul::Scales(const std::vector<at::Tensor>& tensors,
                                at::ScalarType format) const {
  if (!options_.fp8) return {};
  const at::Tensor largest = fp8::AbsMax(tensors);
  options_.fp8->AllReduce(largest.view(at::kInt), ReduceOp::kMax);
  return fp8::Scales(largest, format);
}

ScaledTensor ScaledMatmul::Pack(const at::Tensor& x, const at::Tensor& scales, size_t index,
                                at::ScalarType format) {
  ScaledTensor factor = Packed(x, scales, index, format);
  if (scales.defined()) factor.values = fp8::Quantize(x, factor.scale, format);
  return factor;
}

ScaledTensor ScaledMatmul::PackForBackward(const at::Tensor& x, const at::Tensor& scales,
                                           size_t index, at::ScalarType format) const {
  if (!scales.defined() || !multiplies_quantized_) return Pack(x, scales, index, format);
  ScaledTensor factor = Packed(x, scales, index, format);
  std::tie(factor.values, factor.other_order) = fp8::QuantizeWithTranspose(x, factor.scale, format);
  return factor;
}

ScaledTensor ScaledMatmul::Packed(const at::Tensor& values, const at::Tensor& scales, size_t index,
                                  at::ScalarType format) {
  return {values.detach(), scales.defined() ? scales[static_cast<int64_t>(index)] : at::Tensor(),
          format};
}

ScaledTensor ScaledMatmul::Ready(const ScaledTensor& packed) const {
  if (!packed.scale.defined() || multiplies_quantized_)
    return {AsMatrix(packed.values), packed.scale, packed.format, packed.other_order};
  return {.values = AsMatrix(fp8::Dequantize(packed.values, packed.scale, packed.format, dtype_))};
}

ScaledTensor ScaledMatmul::ReadyAsRight(const ScaledTensor& packed) const {
  ScaledTensor ready = Ready(packed);
  if (ready.scale.defined()) ready.other_order = RowMajor(ready.Transposed()).t();
  return ready;
}

void ScaledMatmul::Into(const at::Tensor& target, const Terms& terms, bool add) const {
  const bool of_quantized = terms.at(0).first.scale.defined();
  const bool is_direct =
      target.is_contiguous() && (!of_quantized || target.scalar_type() == dtype_);
  const at::Tensor sum =
      AsMatrix(is_direct ? target : at::empty(target.sizes(), target.options().dtype(dtype_)));
  bool has_value = add && is_direct;
  if (of_quantized) {
    for (const auto& [a, b] : terms)
      MultiplyQuantized(a, b, sum, std::exchange(has_value, true), dtype_);
  } else {
    ops::Terms plain;
    for (const auto& [a, b] : terms) plain.emplace_back(a.values, b.values);
    ops::Multiply(sum, plain, options_.kernels, has_value ? sum : at::Tensor());
  }
  if (is_direct) return;
  add ? target.add_(sum.view(target.sizes())) : target.copy_(sum.view(target.sizes()));
}

at::Tensor ScaledMatmul::GradientOf(const Backward& in, size_t input, const ScaledTensor& a,
                                    const ScaledTensor& b) const {
  if (!a.scale.defined()) return ops::GradientOf(in, input, a.values, b.values, options_.kernels);
  return in.NowOrLater(input, 1, [=, dtype = dtype_](const Backward& sinks) {
    // On a GPU a float32 result costs the matmul nothing.
    const auto fill = [&](const at::Tensor& target, bool adds) {
      MultiplyQuantized(a, b, target, adds, ops::IsOnGpu(target) ? target.scalar_type() : dtype);
    };
    return ops::FillGradients(sinks, input, {a.values.size(0)}, {b.values.size(1)},
                              a.values.options().dtype(dtype), fill);
  })[0];
}

}  // namespace tessera
