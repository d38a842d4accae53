// Rigid motions, each a rotation and then a translation, over any leading dims.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace tessera {

struct Frames {
  // The frames at `origin` whose x axis points along `x`, and whose y axis is on the side of `y`.
  // All three are [..., 3]. Directions of length 0 give a rotation of zeros.
  static Frames At(const at::Tensor& origin, const at::Tensor& x, const at::Tensor& y);
  static Frames Identity(at::IntArrayRef shape, const at::TensorOptions& options);
  // From [..., 6]: the last three components of a quaternion whose first is 1, and a translation.
  static Frames OfUpdate(const at::Tensor& update);
  static Frames Stack(const std::vector<Frames>& all, int64_t dim);

  // Move `points` [..., count, 3] out of the frames, and into them.
  at::Tensor ToGlobal(const at::Tensor& points) const;
  at::Tensor ToLocal(const at::Tensor& points) const;

  // The frames that `inner` describes within these.
  Frames operator*(const Frames& inner) const;

  // Applies a function of the leading dims, counted from the front, to both tensors.
  Frames Map(const auto& function) const { return {function(rotation), function(translation)}; }

  at::Tensor rotation;     // [..., 3, 3]
  at::Tensor translation;  // [..., 3]
};

// The lengths of `vectors` along `dim`, with `epsilon` under the root.
at::Tensor Lengths(const at::Tensor& vectors, double epsilon, int64_t dim = -1);

// The squared distances [..., A, B] between `a` [..., A, 3] and `b` [..., B, 3]. It has no
// gradient.
at::Tensor SquaredDistances(const at::Tensor& a, const at::Tensor& b);

// The sine and cosine, [..., 2], of the dihedral angle of each four `points` [..., 4, 3].
at::Tensor Dihedrals(const at::Tensor& points);

}  // namespace tessera
