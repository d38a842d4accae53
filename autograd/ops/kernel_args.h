// Converts tensors to the pointers and strides that the kernels take.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <initializer_list>

#include "autograd/ops/gpu.h"
#include "autograd/ops/launch.h"
#include "autograd/ops/ops.h"
#include "kernels/cpu/element.h"
#include "kernels/matrix.h"

namespace tessera::ops {

// Whether the planner should simulate our kernel in place of a fused libtorch kernel, which saves
// the same tensors but does not exist for the meta device.
inline bool StandsIn(const at::Tensor& x) { return IsSimulated(x) && x.numel() > 0; }

// Calls `body.operator()<T>()` with the kernels' type for a tensor of float32 or bfloat16.
template <typename Body>
void WithElement(const at::Tensor& x, const Body& body) {
  if (x.scalar_type() == at::kFloat) {
    body.template operator()<float>();
  } else {
    body.template operator()<kernels::BFloat16>();
  }
}

// A pointer to element `offset` of a contiguous CPU tensor.
template <typename T>
T* At(const at::Tensor& tensor, int64_t offset = 0) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "A kernel needs contiguous CPU tensors");
  if constexpr (std::is_same_v<T, kernels::BFloat16>) {
    return reinterpret_cast<T*>(tensor.data_ptr<at::BFloat16>()) + offset;
  } else {
    return tensor.data_ptr<T>() + offset;
  }
}

// A contiguous alias or copy outside autograd.
inline at::Tensor Dense(const at::Tensor& x) { return x.detach().contiguous(); }

// [..., width] as [rows, width]. It is a view if it can be.
inline at::Tensor AsMatrix(const at::Tensor& x) {
  return x.reshape({c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), x.size(-1)});
}

// Like AsMatrix, but detached and with a column stride of 1.
inline at::Tensor AsRows(const at::Tensor& x) {
  const at::Tensor rows = AsMatrix(x.detach());
  return rows.stride(1) == 1 ? rows : rows.contiguous();
}

// A pointer to the first element of a tensor, such as the result of AsRows.
template <typename T>
T* FirstOf(const at::Tensor& rows) {
  TORCH_CHECK(rows.element_size() == sizeof(T), "A kernel got mixed dtypes");
  return static_cast<T*>(rows.data_ptr());
}

// Describes two dims of a float32 or bfloat16 tensor as a matrix that starts at element `offset`.
inline kernels::Matrix MatrixOf(const at::Tensor& x, int64_t row_dim = -2, int64_t column_dim = -1,
                                int64_t offset = 0) {
  const bool is_bfloat16 = x.scalar_type() == at::kBFloat16;
  TORCH_CHECK(is_bfloat16 || x.scalar_type() == at::kFloat, "A kernel cannot take ", x.dtype());
  return {static_cast<std::byte*>(x.data_ptr()) + offset * x.element_size(),
          is_bfloat16,
          x.size(row_dim),
          x.size(column_dim),
          x.stride(row_dim),
          x.size(column_dim) == 1 ? 1 : x.stride(column_dim)};
}

// A matrix, or a contiguous [..., width], as [rows, width]. An undefined tensor gives an empty one.
inline kernels::Matrix RowsOf(const at::Tensor& x) {
  return x.defined() ? MatrixOf(AsMatrix(x)) : kernels::Matrix();
}

// The address of a tensor on any device, and null for an undefined one.
template <typename T>
T* DataOf(const at::Tensor& x) {
  return x.defined() ? FirstOf<T>(x) : nullptr;
}

// Whether a GPU kernel can read this matrix's rows with vector loads of gpu::kPackSize elements.
inline bool IsAligned(const at::Tensor& x) {
  return x.stride(1) == 1 && (x.storage_offset() | x.stride(0) | x.size(1)) % gpu::kPackSize == 0;
}

// A contiguous alias or copy, whose start a GPU kernel can read with vector loads.
inline at::Tensor Aligned(const at::Tensor& x) {
  return x.storage_offset() % gpu::kPackSize == 0 ? x.contiguous()
                                                  : x.clone(at::MemoryFormat::Contiguous);
}

// Like Aligned, but outside autograd. An undefined tensor stays so.
inline at::Tensor Packed(const at::Tensor& x) { return x.defined() ? Aligned(x.detach()) : x; }

// Converts `x` to float32, unless it is float64.
inline at::Tensor Widened(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

}  // namespace tessera::ops
