#include "parallel/sharding.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

auto FindAxis(auto& axes, const Group& group) {
  return std::ranges::find_if(axes, [&](const Sharding::Axis& axis) {
    return axis.group.world_ranks() == group.world_ranks();
  });
}

}  // namespace

Sharding::Sharding(std::vector<int64_t> whole_shape, std::vector<Axis> axes)
    : whole_shape_(std::move(whole_shape)), axes_(std::move(axes)) {
  for (auto& [group, placement] : axes_) {
    if (placement.is_split()) placement.dim = Wrapped(placement.dim);
  }
}

Sharding::Sharding(std::vector<int64_t> whole_shape, Group group, Placement placement)
    : Sharding(std::move(whole_shape), {{std::move(group), placement}}) {}

Sharding Sharding::With(const Group& group, Placement placement) const {
  std::vector<Axis> axes = axes_;
  const auto axis = FindAxis(axes, group);
  if (axis != axes.end()) {
    axis->placement = placement;
  } else {
    TORCH_CHECK(group.size() == 1, "The sharding has no axis for group ", group.name());
  }
  return Sharding(whole_shape_, std::move(axes));
}

Placement Sharding::Along(const Group& group) const {
  const auto axis = FindAxis(axes_, group);
  return axis == axes_.end() ? Placement::Replicated() : axis->placement;
}

Sharding Sharding::Spanning(const Group& group) const {
  const bool spans = group.size() == 1 || FindAxis(axes_, group) != axes_.end();
  return spans ? *this : WithAxis(group, Placement::Replicated());
}

Sharding Sharding::WithAxis(Group group, Placement placement) const {
  std::vector<Axis> axes = axes_;
  axes.push_back({std::move(group), placement});
  return Sharding(whole_shape_, std::move(axes));
}

Sharding Sharding::Unsplit(int64_t dim, Placement placement) const {
  std::vector<Axis> axes = axes_;
  for (Axis& axis : axes) {
    if (axis.placement == Placement::Split(Wrapped(dim))) axis.placement = placement;
  }
  return Sharding(whole_shape_, std::move(axes));
}

Sharding Sharding::Resized(int64_t dim, int64_t size) const {
  Sharding resized = *this;
  resized.whole_shape_[Wrapped(dim)] = size;
  return resized;
}

Sharding Sharding::Transposed(int64_t first_dim, int64_t second_dim) const {
  const int64_t first = Wrapped(first_dim);
  const int64_t second = Wrapped(second_dim);
  Sharding swapped = *this;
  std::swap(swapped.whole_shape_[first], swapped.whole_shape_[second]);
  for (auto& [group, placement] : swapped.axes_) {
    if (placement == Placement::Split(first) || placement == Placement::Split(second)) {
      placement.dim = first + second - placement.dim;
    }
  }
  return swapped;
}

bool Sharding::Splits(int64_t dim) const {
  return std::ranges::any_of(axes_, [&](const Axis& axis) {
    return axis.group.size() > 1 && axis.placement == Placement::Split(Wrapped(dim));
  });
}

Box Sharding::LocalBox() const {
  Box box{whole_shape_, {}};
  for (int64_t dim = 0; dim < std::ssize(whole_shape_); ++dim) {
    box.ranges.push_back(RangeAt(axes_.size(), dim));
  }
  return box;
}

at::Tensor Sharding::LocalPart(const at::Tensor& whole) const {
  TORCH_CHECK(whole.sizes() == at::IntArrayRef(whole_shape_), "Expected the whole shape ",
              at::IntArrayRef(whole_shape_), ", but got ", whole.sizes());
  at::Tensor part = whole;
  for (int64_t dim = 0; const Range range : LocalBox().ranges) {
    part = part.narrow(dim++, range.begin, range.size());
  }
  return part;
}

at::Tensor Sharding::Whole(const at::Tensor& local) const {
  CheckLocal(local);
  at::Tensor whole = local.detach();
  for (size_t axis = axes_.size(); axis-- > 0;) {
    const auto& [group, placement] = axes_[axis];
    if (placement.is_split()) {
      whole = group.AllGather(whole, placement.dim, LengthAt(axis, placement.dim));
    } else if (placement == Placement::Partial()) {
      whole = whole.clone();
      group.AllReduce(whole);
    } else if (placement.kind == Placement::Kind::kOwned) {
      if (group.rank() != placement.owner) {
        whole = at::empty(tessera::Resized(whole.sizes(), 0, LengthAt(axis, 0)), whole.options());
      }
      group.Broadcast(whole, placement.owner);
    }
  }
  return whole;
}

int64_t Sharding::NumParts() const {
  int64_t parts = 1;
  for (const auto& [group, placement] : axes_) {
    if (placement.is_split() || placement.kind == Placement::Kind::kOwned) parts *= group.size();
  }
  return parts;
}

void Sharding::CheckLocal(const at::Tensor& local) const {
  const std::vector<int64_t> shape = LocalShape();
  TORCH_CHECK(local.sizes() == at::IntArrayRef(shape), "This rank's part of a tensor of shape ",
              at::IntArrayRef(whole_shape_), " should be ", at::IntArrayRef(shape), ", but is ",
              local.sizes());
}

int64_t Sharding::Wrapped(int64_t dim) const {
  return c10::maybe_wrap_dim(dim, std::ssize(whole_shape_), /*wrap_scalar=*/false);
}

Range Sharding::RangeAt(size_t axis, int64_t dim) const {
  Range range{0, whole_shape_[dim]};
  for (size_t outer = 0; outer < axis; ++outer) {
    const auto& [group, placement] = axes_[outer];
    if (placement.kind == Placement::Kind::kOwned && dim == 0 && group.rank() != placement.owner) {
      range.end = range.begin;
    }
    if (placement != Placement::Split(dim)) continue;
    const Range part = group.LocalRange(range.size());
    range = {range.begin + part.begin, range.begin + part.end};
  }
  return range;
}

}  // namespace tessera
