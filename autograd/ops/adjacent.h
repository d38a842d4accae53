// Views that span tensors lying next to each other in memory, so that one matmul can take them all
// without a copy. The views are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>

namespace tessera::ops {

// Whether both tensors are contiguous, differ in shape at most in dim 0, and `next` begins where
// `x` ends. This holds for the weights of a data-parallel bucket, and for its biases.
bool Follows(const at::Tensor& x, const at::Tensor& next);
// A view of the tensors concatenated along dim 0, or undefined unless each Follows the last.
at::Tensor Stacked(std::span<const at::Tensor> tensors);

// Whether the columns of the matrix `next` continue where the columns of `x` end.
bool IsBeside(const at::Tensor& x, const at::Tensor& next);
// A view of the matrices concatenated along dim 1, or undefined unless each IsBeside the last.
at::Tensor SideBySide(std::span<const at::Tensor> matrices);

// A view of the matrices as [groups, rows, columns], where each group is `parts` consecutive
// matrices, Stacked. It is undefined unless all groups have one shape and are evenly spaced.
at::Tensor StackedInGroups(std::span<const at::Tensor> matrices, size_t parts);

}  // namespace tessera::ops
