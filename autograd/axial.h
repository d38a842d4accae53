// Dynamic Axial Parallelism: a group that splits grids, [..., rows, columns, channels], along their
// rows or their columns, and turns one split into the other.
//
//   const Axial axial = Axial::OfConsecutive(world, 4);
//   x = axial.Scatter(grid, Axial::kRows);
//   x = row_attention->forward(x, axial.ByRows(grid.sizes()));
//   x = axial.RowToCol(x, rows);
//   x = column_attention->forward(x, axial.ByColumns(grid.sizes()));
//
// It is a value, and so is whether it is on. Backward and recomputation therefore see what forward
// saw. The rules of autograd/collectives.h hold, and a tensor that needs no gradient leaves no
// graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "autograd/collectives.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/sharding.h"
#include "parallel/world.h"

namespace tessera {

class Axial {
 public:
  static constexpr int64_t kRows = -3;
  static constexpr int64_t kColumns = -2;

  // Of this rank alone.
  Axial() = default;
  // Ranks 0 to size - 1 are group 0, and so on. `size` must divide the world's.
  static Axial OfConsecutive(World& world, int size);
  // Along the layout's axial axis.
  static Axial Of(World& world, const Layout& layout);

  // While it is off, these three are those of this rank alone, and nothing below moves any data.
  const Group& group() const { return is_on_ ? group_ : alone_; }
  int size() const { return group().size(); }
  int rank() const { return group().rank(); }
  // Which of the job's axial groups this is.
  int group_index() const { return group_index_; }

  // For layers, which then give each weight its whole gradient.
  Sharding ByRows(at::IntArrayRef whole_shape) const;
  Sharding ByColumns(at::IntArrayRef whole_shape) const;

  // Each takes the whole size of the dim that is split so far.
  at::Tensor RowToCol(const at::Tensor& x, int64_t rows) const;
  at::Tensor ColToRow(const at::Tensor& x, int64_t columns) const;
  Pending StartRowToCol(const at::Tensor& x, int64_t rows) const;
  Pending StartColToRow(const at::Tensor& x, int64_t columns) const;

  at::Tensor Scatter(const at::Tensor& x, int64_t dim) const;
  at::Tensor Gather(const at::Tensor& x, int64_t dim, int64_t size) const;
  at::Tensor GatherPartial(const at::Tensor& x, int64_t dim, int64_t size) const;
  at::Tensor Copy(const at::Tensor& x) const;
  at::Tensor Reduce(const at::Tensor& x) const;
  at::Tensor Broadcast(const at::Tensor& x, int root) const;

  Axial Off() const;
  Axial On() const;

  // A region gets a tensor and the Axial to use for it. It must keep the size of `dim`.
  using Region = std::function<at::Tensor(const at::Tensor&, const Axial&)>;
  // Runs it replicated, on the whole of an `x` that is split along `dim`, and splits the result.
  at::Tensor WhileOff(const at::Tensor& x, int64_t dim, int64_t size, const Region& region) const;
  // Runs it on this rank's part of a replicated `x`, and joins the result. If this is on already,
  // it is an error.
  at::Tensor WhileOn(const at::Tensor& x, int64_t dim, const Region& region) const;

 private:
  Group group_;
  Group alone_;
  int group_index_ = 0;
  bool is_on_ = true;
};

}  // namespace tessera
