// fp8 quantization with one scale per tensor. Nothing here is differentiable or causes a host sync.
//
//   const at::Tensor scale = fp8::Scales(fp8::AbsMax({x}), fp8::kValues)[0];
//   const at::Tensor bytes = fp8::Quantize(x, scale, fp8::kValues);
//   rounded = fp8::Dequantize(bytes, scale, fp8::kValues, x.scalar_type());
//
// Scales are powers of two. So dequantizing is exact even in bfloat16, quantizing again loses
// nothing more, and the scale affects only elements small enough to underflow the format.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace tessera::fp8 {

inline constexpr at::ScalarType kValues = at::kFloat8_e4m3fn;
inline constexpr at::ScalarType kGradients = at::kFloat8_e5m2;

// Returns each tensor's maximum magnitude, as a float32 vector, with 0 for an empty tensor. Viewed
// as int32 the values keep their order, with NaN largest, so an integer max all-reduce propagates
// NaN with no special case.
at::Tensor AbsMax(const std::vector<at::Tensor>& tensors);

// Returns, for each magnitude from AbsMax, the smallest scale at which it fits the format.
at::Tensor Scales(const at::Tensor& largest, at::ScalarType format);

// Returns the quantized values as uint8, which every backend and copy kernel supports.
at::Tensor Quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType format);
// Like Quantize, but also returns the same values as a column-major matrix whose columns are the
// last dim, if that is cheaper than transposing later. Otherwise the second tensor is undefined.
std::pair<at::Tensor, at::Tensor> QuantizeWithTranspose(const at::Tensor& x,
                                                        const at::Tensor& scale,
                                                        at::ScalarType format);
at::Tensor Dequantize(const at::Tensor& quantized, const at::Tensor& scale, at::ScalarType format,
                      at::ScalarType dtype);

}  // namespace tessera::fp8
