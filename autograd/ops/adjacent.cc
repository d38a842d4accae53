#include "autograd/ops/adjacent.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>

#include "parallel/range.h"

namespace tessera::ops {
namespace {

bool ShareStorage(const at::Tensor& x, const at::Tensor& y) {
  return x.defined() && y.defined() && x.dtype() == y.dtype() && x.dim() == y.dim() &&
         x.dim() > 0 && x.is_alias_of(y);
}

template <typename Joins>
at::Tensor Concatenated(std::span<const at::Tensor> tensors, int64_t dim, const Joins& joins) {
  if (std::ranges::adjacent_find(tensors, std::not_fn(joins)) != tensors.end()) return {};
  const at::Tensor& first = tensors.front();
  if (!first.defined()) return {};
  if (tensors.size() == 1) return first.detach();
  int64_t size = 0;
  for (const at::Tensor& x : tensors) size += x.size(dim);
  const std::vector<int64_t> shape = Resized(first.sizes(), dim, size);
  return dim == 0
             ? first.detach().as_strided({size * (first.numel() / first.size(0))}, {1}).view(shape)
             : first.detach().as_strided(shape, {std::max(first.stride(0), size), 1});
}

}  // namespace

bool Follows(const at::Tensor& x, const at::Tensor& next) {
  return ShareStorage(x, next) && x.numel() > 0 && x.is_contiguous() && next.is_contiguous() &&
         x.sizes().slice(1) == next.sizes().slice(1) &&
         next.storage_offset() == x.storage_offset() + x.numel();
}

at::Tensor Stacked(std::span<const at::Tensor> tensors) {
  return Concatenated(tensors, 0, Follows);
}

bool IsBeside(const at::Tensor& x, const at::Tensor& next) {
  return ShareStorage(x, next) && x.dim() == 2 && x.size(0) == next.size(0) &&
         x.strides() == next.strides() && x.stride(1) == 1 &&
         x.stride(0) >= x.size(1) + next.size(1) &&
         next.storage_offset() == x.storage_offset() + x.size(1);
}

at::Tensor SideBySide(std::span<const at::Tensor> matrices) {
  return Concatenated(matrices, 1, IsBeside);
}

at::Tensor StackedInGroups(std::span<const at::Tensor> matrices, size_t parts) {
  if (matrices.empty()) return {};
  const at::Tensor first = Stacked(matrices.first(parts));
  if (!first.defined() || !first.is_contiguous()) return {};
  const int64_t spacing = matrices.size() == parts
                              ? first.numel()
                              : matrices[parts].storage_offset() - first.storage_offset();
  for (size_t i = parts; i < matrices.size(); ++i) {
    const at::Tensor& before = matrices[i - parts];
    if (!ShareStorage(before, matrices[i]) || before.sizes() != matrices[i].sizes() ||
        !matrices[i].is_contiguous() || spacing < first.numel() ||
        matrices[i].storage_offset() != before.storage_offset() + spacing) {
      return {};
    }
  }
  const auto groups = static_cast<int64_t>(matrices.size() / parts);
  return first.as_strided({groups, first.size(0), first.size(1)}, {spacing, first.size(1), 1});
}

}  // namespace tessera::ops
