#include "autograd/axial.h"

#include <algorithm>
#include <vector>

namespace tessera {

Axial Axial::OfConsecutive(World& world, int size) {
  const absl::StatusOr<Layout> layout = Layout::Create({.axial_degree = size}, world.size());
  TORCH_CHECK(layout.ok(), layout.status().message());
  return Of(world, *layout);
}

Axial Axial::Of(World& world, const Layout& layout) {
  Axial axial;
  axial.group_ = world.GroupAlong(layout.mesh(), {Layout::kAxial});
  const std::vector<std::vector<int>> groups = layout.mesh().Groups({Layout::kAxial});
  axial.group_index_ =
      static_cast<int>(std::ranges::find(groups, axial.group_.world_ranks()) - groups.begin());
  return axial;
}

Sharding Axial::ByRows(at::IntArrayRef whole_shape) const {
  return Sharding(whole_shape.vec(), group(), Placement::Split(kRows));
}

Sharding Axial::ByColumns(at::IntArrayRef whole_shape) const {
  return Sharding(whole_shape.vec(), group(), Placement::Split(kColumns));
}

at::Tensor Axial::RowToCol(const at::Tensor& x, int64_t rows) const {
  return AllToAll(x, kRows, rows, kColumns, group());
}

at::Tensor Axial::ColToRow(const at::Tensor& x, int64_t columns) const {
  return AllToAll(x, kColumns, columns, kRows, group());
}

Pending Axial::StartRowToCol(const at::Tensor& x, int64_t rows) const {
  return StartAllToAll(x, kRows, rows, kColumns, group());
}

Pending Axial::StartColToRow(const at::Tensor& x, int64_t columns) const {
  return StartAllToAll(x, kColumns, columns, kRows, group());
}

at::Tensor Axial::Scatter(const at::Tensor& x, int64_t dim) const {
  return tessera::Scatter(x, dim, group());
}

at::Tensor Axial::Gather(const at::Tensor& x, int64_t dim, int64_t size) const {
  return tessera::Gather(x, dim, size, group());
}

at::Tensor Axial::GatherPartial(const at::Tensor& x, int64_t dim, int64_t size) const {
  return tessera::GatherPartial(x, dim, size, group());
}

at::Tensor Axial::Copy(const at::Tensor& x) const { return tessera::Copy(x, group()); }

at::Tensor Axial::Reduce(const at::Tensor& x) const { return tessera::Reduce(x, group()); }

at::Tensor Axial::Broadcast(const at::Tensor& x, int root) const {
  return is_on_ ? tessera::Broadcast(x, root, group_) : x;
}

Axial Axial::Off() const {
  Axial off = *this;
  off.is_on_ = false;
  return off;
}

Axial Axial::On() const {
  Axial on = *this;
  on.is_on_ = true;
  return on;
}

at::Tensor Axial::WhileOff(const at::Tensor& x, int64_t dim, int64_t size,
                           const Region& region) const {
  return Scatter(region(Gather(x, dim, size), Off()), dim);
}

at::Tensor Axial::WhileOn(const at::Tensor& x, int64_t dim, const Region& region) const {
  TORCH_CHECK(!is_on_, "WhileOn is for an Axial that is off");
  const Axial on = On();
  return on.Gather(region(on.Scatter(x, dim), on), dim, x.size(dim));
}

}  // namespace tessera
