// The step from tensors to the kernels, which take pointers.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>

#include "autograd/ops/kernels/element.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {

inline bool UsesKernel(Kernels kernels, const at::Tensor& x) {
  return kernels == Kernels::kFast && x.is_cpu() && x.numel() > 0 &&
         (x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16);
}

// Calls `body.operator()<T>()` with the kernels' type for a tensor that UsesKernel accepts.
template <typename Body>
void WithElement(const at::Tensor& x, const Body& body) {
  if (x.scalar_type() == at::kFloat) {
    body.template operator()<float>();
  } else {
    body.template operator()<kernels::BFloat16>();
  }
}

// Element number `offset` of a contiguous CPU tensor.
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

// In float32, unless it is in float64.
inline at::Tensor Widened(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

}  // namespace tessera::ops
