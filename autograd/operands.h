// The input and the weights of a product, with their scales in fp8, from forward to backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <utility>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/scaled_matmul.h"

namespace tessera {

class Operands {
 public:
  // In fp8 this is a collective.
  static Operands Of(const ScaledMatmul& by, const at::Tensor& x, const Tensors& weights);

  // The weights are saved as they are, since data parallelism frees and refills them.
  Tensors Save(const at::Tensor& packed_input) const;
  // The packed input, and the rest.
  static std::pair<ScaledTensor, Operands> Restore(const Tensors& saved);

  const at::Tensor& weight(size_t index) const { return weights_[index]; }

  ScaledTensor PackInput(const at::Tensor& x) const;
  // After Restore they are packed for backward.
  ScaledTensor ReadyWeight(const ScaledMatmul& by, size_t index) const;
  std::vector<ScaledTensor> ReadyWeights(const ScaledMatmul& by) const;

 private:
  Operands(at::Tensor scales, Tensors weights, bool is_backward = false)
      : scales_(std::move(scales)), weights_(std::move(weights)), is_backward_(is_backward) {}

  at::Tensor scales_;  // The input's, and then the weights'.
  Tensors weights_;
  bool is_backward_;
};

}  // namespace tessera
