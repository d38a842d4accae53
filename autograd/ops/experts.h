// The ops of a mixture of experts. As those of ops.h, they are differentiable and local to a rank,
// and never make the host wait for a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "autograd/ops/forms.h"

namespace tessera::ops {

struct Routing {
  at::Tensor probabilities;  // [..., experts]
  at::Tensor choices;        // [..., top_k], as the gates are.
  at::Tensor gates;          // The choices' probabilities, scaled to a sum of 1.
};

// From a router's `logits` [..., experts], in at least float32. Each token takes its top k experts,
// unless `choices` is defined.
Routing Route(const at::Tensor& logits, int64_t top_k, const at::Tensor& choices, Kernels kernels);

// A new order for rows. Both tensors are int64 vectors.
struct Permutation {
  Permutation Inverse() const { return {places, sources}; }

  at::Tensor sources;  // By place after it.
  at::Tensor places;   // By place before it.
};

// Permutes the rows of `x` [rows, dim], each of which stands for so many consecutive `copies`.
at::Tensor Permute(const at::Tensor& x, const Permutation& order, int64_t copies, Kernels kernels);

// Undoes that order, and sums each token's copies under its `gates` [tokens, copies].
at::Tensor Combine(const at::Tensor& rows, const Permutation& order, const at::Tensor& gates,
                   Kernels kernels);

// Whether GroupedLinears can take these weights, with inputs of their dtype: each expert has so
// many consecutive `parts`, and they are evenly spaced in memory, as in a bucket.
bool CanGroup(const std::vector<at::Tensor>& weights, size_t parts, Kernels kernels);

// For each part, multiplies each expert's rows of `x` [rows, in] by its weight [out, in],
// transposed. `ends` [experts] is where those rows end, as int32 on the device. It is one matmul,
// and two in backward, where the weights' gradients are rounded to bfloat16 before they are summed.
std::vector<at::Tensor> GroupedLinears(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                       size_t parts, const at::Tensor& ends);

}  // namespace tessera::ops
