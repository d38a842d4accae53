// Describes which part of a whole tensor a rank holds, much like the placements of a PyTorch
// DTensor. A Sharding is a small value kept beside a plain local tensor, for activations and
// parameters alike.
//
//   const Sharding by_sequence({batch, length, dim}, tensor_group, Placement::Split(1));
//   by_sequence.LocalShape();  // [batch, length / tp, dim]
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "parallel/box.h"
#include "parallel/group.h"
#include "parallel/range.h"

namespace tessera {

// How a tensor is laid out over the ranks of one axis, which also fixes the layout of its gradient.
struct Placement {
  enum class Kind : uint8_t { kReplicated, kCopied, kSplit, kPartial, kOwned };

  // Each rank has the whole tensor and does the same work with it, so each gets the whole gradient.
  static Placement Replicated() { return {Kind::kReplicated}; }
  // Each rank has the whole tensor but does different work with it, so each rank's gradient is a
  // partial sum.
  static Placement Copied() { return {Kind::kCopied}; }
  // Each rank has its SplitRange of `dim`, and of the gradient.
  static Placement Split(int64_t dim) { return {Kind::kSplit, dim}; }
  // The tensor is the sum of what the ranks have. Each gets the whole gradient.
  static Placement Partial() { return {Kind::kPartial}; }

  // One member has the whole tensor, and on the others dim 0 has length 0. This is for parameters,
  // such as an expert's.
  static Placement OwnedBy(int member) { return {Kind::kOwned, 0, member}; }

  bool is_split() const { return kind == Kind::kSplit; }
  bool operator==(const Placement&) const = default;

  Kind kind = Kind::kReplicated;
  int64_t dim = 0;
  int owner = 0;
};

class Sharding {
 public:
  struct Axis {
    Group group;
    Placement placement;
  };

  // `axes` go from outermost to innermost: where two split the same dim, the later one splits the
  // earlier one's part again. Along any axis that is not listed, the tensor is replicated.
  explicit Sharding(std::vector<int64_t> whole_shape, std::vector<Axis> axes = {});
  Sharding(std::vector<int64_t> whole_shape, Group group, Placement placement);

  const std::vector<int64_t>& whole_shape() const { return whole_shape_; }
  // Their placements' dims are never negative.
  const std::vector<Axis>& axes() const { return axes_; }

  // Returns a copy with `placement` along `group`, which must be one of the axes or have one rank.
  Sharding With(const Group& group, Placement placement) const;

  // Returns the placement along `group`, which is Replicated if `group` is not one of the axes.
  Placement Along(const Group& group) const;
  // Returns a copy that has `group` among its axes. A missing group of more than one rank is added
  // as the innermost axis, replicated.
  Sharding Spanning(const Group& group) const;

  // Returns a copy with a new innermost axis.
  Sharding WithAxis(Group group, Placement placement) const;
  // Returns a copy in which each axis that splits `dim` has `placement` instead.
  Sharding Unsplit(int64_t dim, Placement placement) const;
  // Return the sharding of the tensor with the whole length of `dim` changed to `size`, and of the
  // tensor with two dims swapped.
  Sharding Resized(int64_t dim, int64_t size) const;
  Sharding Transposed(int64_t first_dim, int64_t second_dim) const;

  // Whether a group of more than one rank splits `dim`.
  bool Splits(int64_t dim) const;

  Box LocalBox() const;
  std::vector<int64_t> LocalShape() const { return LocalBox().Shape(); }

  // A view of this rank's part of the whole tensor.
  at::Tensor LocalPart(const at::Tensor& whole) const;

  // Assembles the whole tensor from every rank's part. It is a collective on each axis, and is not
  // differentiable.
  at::Tensor Whole(const at::Tensor& local) const;

  // The number of distinct parts that the tensor is split into, empty ones included.
  int64_t NumParts() const;

  // The length of this rank's part of `dim` after only the axes before number `axis` have split it.
  int64_t LengthAt(size_t axis, int64_t dim) const { return RangeAt(axis, dim).size(); }

  // Throws unless `local` has this rank's shape.
  void CheckLocal(const at::Tensor& local) const;

 private:
  int64_t Wrapped(int64_t dim) const;
  Range RangeAt(size_t axis, int64_t dim) const;

  std::vector<int64_t> whole_shape_;
  std::vector<Axis> axes_;
};

}  // namespace tessera
