#include "autograd/multiplier.h"

#include <ATen/ATen.h>

#include "autograd/fp8.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/product.h"

namespace tessera {
namespace {

using ops::AsMatrix;

// Row-major, and with both sizes a multiple of 16, as a GPU wants it. The code 0 is the number 0.
at::Tensor Aligned(const at::Tensor& codes, at::ScalarType format) {
  constexpr int64_t kMultiple = 16;
  const int64_t rows = RoundUp(codes.size(0), kMultiple) - codes.size(0);
  const int64_t columns = RoundUp(codes.size(1), kMultiple) - codes.size(1);
  return (rows + columns == 0 ? codes : at::constant_pad_nd(codes, {0, columns, 0, rows}))
      .contiguous()
      .view(format);
}

at::Tensor ProductOfCodes(const Factor& a, const Factor& b, at::ScalarType dtype) {
  const int64_t rows = a.values.size(0);
  const int64_t columns = b.values.size(1);
  if (a.values.numel() == 0 || b.values.numel() == 0) {
    return at::zeros({rows, columns}, a.values.options().dtype(dtype));
  }
  // A scale is copied, as cuBLAS may want its address aligned.
  return at::_scaled_mm(Aligned(a.values, a.format), Aligned(b.values.t(), b.format).t(),
                        a.scale.clone(), b.scale.clone(), /*bias=*/{}, /*scale_result=*/{}, dtype)
      .narrow(0, 0, rows)
      .narrow(1, 0, columns);
}

}  // namespace

Multiplier::Multiplier(MatmulOptions options, const at::Tensor& x)
    : options_(std::move(options)),
      dtype_(ops::MultipliesByKernel(x, options_.kernels) ? at::kFloat : x.scalar_type()),
      multiplies_codes_(options_.kernels == Kernels::kFast && x.scalar_type() != at::kDouble) {}

at::Tensor Multiplier::Scales(const std::vector<at::Tensor>& tensors, at::ScalarType format) const {
  if (!options_.fp8) return {};
  const at::Tensor largest = fp8::Largest(tensors);
  options_.fp8->AllReduce(largest.view(at::kInt), ReduceOp::kMax);
  return fp8::Scales(largest, format);
}

Factor Multiplier::Pack(const at::Tensor& x, const at::Tensor& scales, size_t index,
                        at::ScalarType format) {
  Factor factor = Packed(x, scales, index, format);
  if (scales.defined()) factor.values = fp8::Encode(x, factor.scale, format);
  return factor;
}

Factor Multiplier::Packed(const at::Tensor& values, const at::Tensor& scales, size_t index,
                          at::ScalarType format) {
  return {values.detach(), scales.defined() ? scales[static_cast<int64_t>(index)] : at::Tensor(),
          format};
}

Factor Multiplier::Ready(const Factor& packed) const {
  if (!packed.scale.defined() || multiplies_codes_) return packed.With(AsMatrix(packed.values));
  return {.values = AsMatrix(fp8::Decode(packed.values, packed.scale, packed.format, dtype_))};
}

void Multiplier::Into(const at::Tensor& target, const Terms& terms, bool add) const {
  const bool of_codes = terms.at(0).first.scale.defined();
  const bool is_direct = target.is_contiguous() && (!of_codes || target.scalar_type() == dtype_);
  const at::Tensor sum =
      AsMatrix(is_direct ? target : at::empty(target.sizes(), target.options().dtype(dtype_)));
  bool has_value = add && is_direct;
  if (of_codes) {
    for (const auto& [a, b] : terms) {
      const at::Tensor product = ProductOfCodes(a, b, dtype_);
      std::exchange(has_value, true) ? sum.add_(product) : sum.copy_(product);
    }
  } else {
    ops::Terms plain;
    for (const auto& [a, b] : terms) plain.emplace_back(a.values, b.values);
    ops::Multiply(sum, plain, options_.kernels, has_value ? sum : at::Tensor());
  }
  if (is_direct) return;
  add ? target.add_(sum.view(target.sizes())) : target.copy_(sum.view(target.sizes()));
}

at::Tensor Multiplier::GradientOf(const Backward& in, size_t input, const Factor& a,
                                  const Factor& b) const {
  if (!a.scale.defined()) return ops::GradientOf(in, input, a.values, b.values, options_.kernels);
  return in.wanted[input] ? ProductOfCodes(a, b, dtype_) : at::Tensor();
}

}  // namespace tessera
