// Carries a matmul's input and weights, with their fp8 scales, from forward to backward. See
// autograd/scaled_matmul.h for what "packed" and "ready" mean.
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
  // Computes the scales. In fp8 this is a collective.
  static Operands Of(const ScaledMatmul& by, const at::Tensor& x, const Tensors& weights);

  // Returns the tensors to save for backward. The weights are saved unquantized, since data
  // parallelism frees and refills their storage.
  Tensors Save(const at::Tensor& packed_input) const;
  // The inverse of Save: returns the packed input, and the weights with their scales.
  static std::pair<ScaledTensor, Operands> Restore(const Tensors& saved);

  const at::Tensor& weight(size_t index) const { return weights_[index]; }

  ScaledTensor PackInput(const at::Tensor& x) const;
  // Returns weights ready for a matmul. After Restore, they are packed with PackForBackward.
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
