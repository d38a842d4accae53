// The arithmetic of a matmul that is done in pieces, in the input's dtype or in fp8. Nothing here
// is recorded by autograd.
//
// A tensor is quantized to fp8 once (Pack). Collectives and autograd carry the quantized copy.
// Ready then turns it into a matmul operand, dequantizing it if there is no fp8 matmul to use.
// Without fp8 the same calls pass the tensor through.
//
//   const ScaledMatmul by(options, x);
//   const at::Tensor scales = by.Scales({x, weight}, fp8::kValues);
//   const ScaledTensor a = by.Ready(ScaledMatmul::Pack(x, scales, 0, fp8::kValues));
//   const ScaledTensor b = by.Ready(ScaledMatmul::Pack(weight, scales, 1, fp8::kValues));
//   by.Into(y, {{a, b.Transposed()}});
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/matmul_options.h"
#include "parallel/range.h"

namespace tessera {

struct ScaledTensor {
  ScaledTensor With(at::Tensor other) const { return {std::move(other), scale, format}; }
  ScaledTensor Narrowed(int64_t dim, Range range) const {
    if (range.size() == values.size(dim)) return *this;
    return With(values.narrow(dim, range.begin, range.size()));
  }
  ScaledTensor Transposed() const {
    return {values.t(), scale, format, other_order.defined() ? other_order.t() : other_order};
  }

  at::Tensor values;  // Quantized to `format` if `scale` is defined, and otherwise plain.
  at::Tensor scale;
  at::ScalarType format;
  // Optional: the same quantized matrix, column-major if `values` is row-major and the other way
  // round. An fp8 matmul takes each operand in only one order, and backward needs both.
  at::Tensor other_order;
};

class ScaledMatmul {
 public:
  // For matmuls of tensors with the dtype and device of `x`.
  ScaledMatmul(MatmulOptions options, const at::Tensor& x);

  // The dtype in which matmuls produce their results, which may be wider than the operands'.
  at::ScalarType dtype() const { return dtype_; }
  bool is_fp8() const { return options_.fp8.has_value(); }

  // Returns a vector with each tensor's scale. It is a collective. Without fp8 it returns
  // undefined.
  at::Tensor Scales(const std::vector<at::Tensor>& tensors, at::ScalarType format) const;
  // Quantizes `x` with scales[index]. If `scales` is undefined, `x` is only detached.
  static ScaledTensor Pack(const at::Tensor& x, const at::Tensor& scales, size_t index,
                           at::ScalarType format);
  // Like Pack, but may also fill `other_order`, since backward uses the tensor in both orders.
  ScaledTensor PackForBackward(const at::Tensor& x, const at::Tensor& scales, size_t index,
                               at::ScalarType format) const;
  // Wraps `values` that Pack has already quantized with scales[index].
  static ScaledTensor Packed(const at::Tensor& values, const at::Tensor& scales, size_t index,
                             at::ScalarType format);

  // Returns a matmul operand: a matrix whose columns are the last dim of `packed`.
  ScaledTensor Ready(const ScaledTensor& packed) const;
  // Like Ready, but transposes once for a tensor that is the right operand of several matmuls.
  ScaledTensor ReadyAsRight(const ScaledTensor& packed) const;

  // Into sets `target`, whose last dim is the columns, to the sum of the matmuls of these pairs of
  // ready operands. With `add`, it adds the sum to `target`.
  using Terms = std::vector<std::pair<ScaledTensor, ScaledTensor>>;
  void Into(const at::Tensor& target, const Terms& terms, bool add = false) const;

  // Like ops::GradientOf, for ready operands.
  at::Tensor GradientOf(const Backward& in, size_t input, const ScaledTensor& a,
                        const ScaledTensor& b) const;

 private:
  MatmulOptions options_;
  at::ScalarType dtype_;
  bool multiplies_quantized_;
};

}  // namespace tessera
