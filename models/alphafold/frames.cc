#include "models/alphafold/frames.h"

#include <ATen/ATen.h>

namespace tessera {
namespace {

at::Tensor Unit(const at::Tensor& vectors) {
  return vectors / Lengths(vectors, 1e-8).unsqueeze(-1);
}

at::Tensor Eye(const at::TensorOptions& options) {
  const at::Tensor index = at::arange(3, options);
  return index.unsqueeze(1).eq(index).to(options.dtype());
}

}  // namespace

Frames Frames::At(const at::Tensor& origin, const at::Tensor& x, const at::Tensor& y) {
  const at::Tensor first = Unit(x);
  const at::Tensor second = Unit(y - first * (first * y).sum(-1, /*keepdim=*/true));
  return {at::stack({first, second, at::linalg_cross(first, second)}, -1), origin};
}

Frames Frames::Identity(at::IntArrayRef shape, const at::TensorOptions& options) {
  std::vector<int64_t> sizes = shape.vec();
  sizes.push_back(3);
  const at::Tensor origins = at::zeros(sizes, options);
  return {origins.unsqueeze(-1) + Eye(options), origins};
}

// The quaternion (1, v) rotates by ((1 - |v|^2) I + 2 v v^T + 2 [v]x) / (1 + |v|^2), where [v]x is
// the matrix of the cross product with v.
Frames Frames::OfUpdate(const at::Tensor& update) {
  const at::Tensor row = update.narrow(-1, 0, 3).unsqueeze(-2);
  const at::Tensor square = row.square().sum(-1, /*keepdim=*/true);
  const at::Tensor eye = Eye(update.options());
  const at::Tensor outer = row.mT() * row;
  const at::Tensor cross = at::linalg_cross(eye.expand_as(outer), row.expand_as(outer));
  return {((1 - square) * eye).add(outer + cross, 2) / (1 + square), update.narrow(-1, 3, 3)};
}

Frames Frames::Stack(const std::vector<Frames>& all, int64_t dim) {
  std::vector<at::Tensor> rotations;
  std::vector<at::Tensor> translations;
  for (const auto& [rotation, translation] : all) {
    rotations.push_back(rotation);
    translations.push_back(translation);
  }
  return {at::stack(rotations, dim), at::stack(translations, dim)};
}

at::Tensor Frames::ToGlobal(const at::Tensor& points) const {
  return points.matmul(rotation.mT()) + translation.unsqueeze(-2);
}

at::Tensor Frames::ToLocal(const at::Tensor& points) const {
  return (points - translation.unsqueeze(-2)).matmul(rotation);
}

Frames Frames::operator*(const Frames& inner) const {
  return {rotation.matmul(inner.rotation), ToGlobal(inner.translation.unsqueeze(-2)).squeeze(-2)};
}

at::Tensor Lengths(const at::Tensor& vectors, double epsilon, int64_t dim) {
  return (vectors.square().sum(dim) + epsilon).sqrt();
}

// By differences, as |a|^2 + |b|^2 - 2ab would lose the short distances far from the origin.
at::Tensor SquaredDistances(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor rows = a.detach();
  const at::Tensor columns = b.detach().mT().contiguous();
  at::Tensor sum;
  for (int64_t axis = 0; axis < 3; ++axis) {
    const at::Tensor difference = rows.narrow(-1, axis, 1) - columns.narrow(-2, axis, 1);
    sum = sum.defined() ? sum.addcmul_(difference, difference) : difference.square();
  }
  return sum;
}

at::Tensor Dihedrals(const at::Tensor& points) {
  const std::vector<at::Tensor> p = points.unbind(-2);
  const at::Tensor last = Frames::At(p[2], p[2] - p[1], p[0] - p[2]).ToLocal(p[3].unsqueeze(-2));
  return Unit(at::cat({last.select(-1, 2), last.select(-1, 1)}, -1));
}

}  // namespace tessera
