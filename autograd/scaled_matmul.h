// The arithmetic of a product that is done in pieces: plain or in fp8. It is outside autograd.
//
// A tensor is packed once, travels and is saved so, and is readied for the products that take it.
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

  at::Tensor values;  // Codes of `format`, if there is a scale.
  at::Tensor scale;
  at::ScalarType format;
  // Optional: the same matrix of codes, column-major if `values` are row-major and the other way
  // round. An fp8 matmul takes each operand in only one order, and backward needs both.
  at::Tensor other_order;
};

class ScaledMatmul {
 public:
  // For products of tensors that are like `x`.
  ScaledMatmul(MatmulOptions options, const at::Tensor& x);

  // What products come in, which may be wider than their factors.
  at::ScalarType dtype() const { return dtype_; }
  bool is_fp8() const { return options_.fp8.has_value(); }

  // A vector with the scale of each tensor, which is a collective. Without fp8 it is undefined.
  at::Tensor Scales(const std::vector<at::Tensor>& tensors, at::ScalarType format) const;
  // The factor whose scale is number `index` of those, from its tensor or from its packed values.
  static ScaledTensor Pack(const at::Tensor& x, const at::Tensor& scales, size_t index,
                           at::ScalarType format);
  // The same for backward, which multiplies it in both orders.
  ScaledTensor PackForBackward(const at::Tensor& x, const at::Tensor& scales, size_t index,
                               at::ScalarType format) const;
  static ScaledTensor Packed(const at::Tensor& values, const at::Tensor& scales, size_t index,
                             at::ScalarType format);

  // A matrix with the last dim as its columns.
  ScaledTensor Ready(const ScaledTensor& packed) const;
  // The same for one that is the right operand of several matmuls.
  ScaledTensor ReadyAsRight(const ScaledTensor& packed) const;

  // Sets `target`, whose last dim is the columns, to the sum of these products of ready factors, or
  // adds that.
  using Terms = std::vector<std::pair<ScaledTensor, ScaledTensor>>;
  void Into(const at::Tensor& target, const Terms& terms, bool add = false) const;

  // As ops::GradientOf, for ready factors.
  at::Tensor GradientOf(const Backward& in, size_t input, const ScaledTensor& a,
                        const ScaledTensor& b) const;

 private:
  MatmulOptions options_;
  at::ScalarType dtype_;
  bool multiplies_quantized_;
};

}  // namespace tessera
