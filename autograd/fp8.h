// Floating-point numbers of 8 bits, with one scale for a tensor. Nothing here is differentiable, or
// makes the host wait.
//
//   const at::Tensor scale = fp8::Scales(fp8::AbsMax({x}), fp8::kValues)[0];
//   const at::Tensor bytes = fp8::Quantize(x, scale, fp8::kValues);
//   rounded = fp8::Dequantize(bytes, scale, fp8::kValues, x.scalar_type());
//
// Scales are powers of two. So decoding is exact even in bfloat16, encoding again loses nothing
// more, and the scale matters only to elements so small that they leave the format's range.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace tessera::fp8 {

inline constexpr at::ScalarType kValues = at::kFloat8_e4m3fn;
inline constexpr at::ScalarType kGradients = at::kFloat8_e5m2;

// The largest magnitude in each of the tensors, as a float32 vector. An empty one's is 0. Viewed as
// int32 they keep their order, with NaN on top, which spares a maximum over ranks any care for NaN.
at::Tensor AbsMax(const std::vector<at::Tensor>& tensors);

// For each of those magnitudes, the least scale under which it fits the format.
at::Tensor Scales(const at::Tensor& largest, at::ScalarType format);

// The codes are bytes, which every backend and every copying kernel can take.
at::Tensor Quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType format);
// Also gives the same codes as a column-major matrix whose columns are the last dim, if that is
// cheaper now than later. Otherwise the second tensor is undefined.
std::pair<at::Tensor, at::Tensor> QuantizeWithTranspose(const at::Tensor& x,
                                                        const at::Tensor& scale,
                                                        at::ScalarType format);
at::Tensor Dequantize(const at::Tensor& quantized, const at::Tensor& scale, at::ScalarType format,
                      at::ScalarType dtype);

}  // namespace tessera::fp8
