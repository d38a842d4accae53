// Which part of a whole tensor a rank holds. It is a small value beside a plain local tensor, for
// activations and parameters alike.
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

// How the ranks along one axis hold a tensor, which also fixes how they hold its gradient.
struct Placement {
  enum class Kind : uint8_t { kReplicated, kCopied, kSplit, kPartial, kOwned };

  // Each rank has all of it and does the same work with it, so each gets the whole gradient.
  static Placement Replicated() { return {Kind::kReplicated}; }
  // Each rank has all of it but does different work with it, so the gradient is a partial sum.
  static Placement Copied() { return {Kind::kCopied}; }
  // Each rank has its SplitRange of `dim`, and of the gradient.
  static Placement Split(int64_t dim) { return {Kind::kSplit, dim}; }
  // The tensor is the sum of what the ranks have. Each gets the whole gradient.
  static Placement Partial() { return {Kind::kPartial}; }

  // One member has all of it, and the others have none of dim 0. It is for parameters, such as an
  // expert's.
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
  const std::vector<Axis>& axes() const { return axes_; }  // Their dims are not negative.

  // The same, but for the placement along `group`, which must be one of the axes.
  Sharding With(const Group& group, Placement placement) const;

  // Replicated, if `group` is none of the axes.
  Placement Along(const Group& group) const;
  // The same, with `group` among the axes. If it was not, it is the innermost.
  Sharding Spanning(const Group& group) const;

  // The same, with one more axis inside the others.
  Sharding WithAxis(Group group, Placement placement) const;
  // The same, but each axis that splits `dim` has `placement` instead.
  Sharding Unsplit(int64_t dim, Placement placement) const;
  // Of the tensor with another `size` along `dim`, and of the tensor with two dims swapped.
  Sharding Resized(int64_t dim, int64_t size) const;
  Sharding Transposed(int64_t first_dim, int64_t second_dim) const;

  // Whether a group of more than one rank splits `dim`.
  bool Splits(int64_t dim) const;

  Box LocalBox() const;
  std::vector<int64_t> LocalShape() const { return LocalBox().Shape(); }

  // A view of this rank's part of the whole tensor.
  at::Tensor LocalPart(const at::Tensor& whole) const;

  // The whole tensor, from every rank's part. It is a collective on each axis, outside autograd.
  at::Tensor Whole(const at::Tensor& local) const;

  // Into how many different parts the tensor is split, empty ones included.
  int64_t NumParts() const;

  // The length of `dim` that the axes outside axis number `axis` leave to this rank.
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
