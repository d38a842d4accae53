// The ops of a mixture of experts: routing, token permutation and grouped matmuls. Like the ops in
// ops.h, they are differentiable and local to a rank. They never make the host wait for a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "autograd/ops/forms.h"

namespace tessera::ops {

struct Routing {
  at::Tensor probabilities;  // [..., experts]
  at::Tensor choices;        // [..., top_k]: the indices of the chosen experts.
  at::Tensor gates;          // [..., top_k]: their probabilities, normalized to sum to 1.
};

// Routes tokens by a router's `logits` [..., experts], which are in at least float32. Each token
// takes its top k experts, unless `choices` is defined and dictates them.
Routing Route(const at::Tensor& logits, int64_t top_k, const at::Tensor& choices, Kernels kernels);

// A permutation of rows. Both tensors are int64 vectors.
struct Permutation {
  Permutation Inverse() const { return {places, sources}; }

  at::Tensor sources;  // For each output row, the input row that it comes from.
  at::Tensor places;   // For each input row, the output row that it goes to.
};

// Repeats each row of `x` [rows, dim] `copies` times in a row, and permutes the result by `order`.
at::Tensor Permute(const at::Tensor& x, const Permutation& order, int64_t copies, Kernels kernels);

// Undoes the permutation, and sums each token's copies, weighted by `gates` [tokens, copies].
at::Tensor Combine(const at::Tensor& rows, const Permutation& order, const at::Tensor& gates,
                   Kernels kernels);

// Whether GroupedLinears supports these weights, for inputs of the same dtype. Each expert has
// `parts` consecutive weights, and the experts must be evenly spaced in memory, as they are in a
// data-parallel bucket.
bool CanGroup(const std::vector<at::Tensor>& weights, size_t parts, Kernels kernels);

// For each of the `parts`, multiplies each expert's rows of `x` [rows, in] by that expert's weight
// [out, in], transposed. `ends` [experts] has the end offset of each expert's rows, as int32 on the
// device. Forward is one grouped matmul and backward is two. The weights' gradients are rounded to
// bfloat16 before they are accumulated.
std::vector<at::Tensor> GroupedLinears(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                       size_t parts, const at::Tensor& ends);

}  // namespace tessera::ops
