// Views that span tensors which lie next to each other in memory, so that one matmul can take them
// all without a copy. They are outside autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>

namespace tessera::ops {

// Whether both are contiguous, differ at most in dim 0, and `next` begins where `x` ends. The
// weights of a bucket do, and so do its biases.
bool Follows(const at::Tensor& x, const at::Tensor& next);
// The concatenation along dim 0 of tensors that follow each other, or else undefined.
at::Tensor Stacked(std::span<const at::Tensor> tensors);

// Whether the columns of the matrix `next` go on where those of `x` end.
bool IsBeside(const at::Tensor& x, const at::Tensor& next);
// The concatenation along dim 1 of matrices that are so, or else undefined.
at::Tensor SideBySide(std::span<const at::Tensor> matrices);

// As [groups, rows, columns], if each run of `parts` matrices can be stacked, and all those stacks
// are alike and evenly spaced. Otherwise it is undefined.
at::Tensor StackedInGroups(std::span<const at::Tensor> matrices, size_t parts);

}  // namespace tessera::ops
