// Dynamic Axial Parallelism: shards a grid, [..., rows, columns, channels], by rows or by columns
// over a group of ranks, and switches between the two with an all-to-all.
//
//   const Axial axial = Axial::OfConsecutive(world, 4);
//   x = axial.Scatter(grid, Axial::kRows);
//   x = row_attention->forward(x, axial.ByRows(grid.sizes()));
//   x = axial.RowToCol(x, rows);
//   x = column_attention->forward(x, axial.ByColumns(grid.sizes()));
//
// An Axial is a copyable value that includes its on/off state, so backward and recomputation see
// the state that forward saw. The rules of autograd/collectives.h apply. An input that needs no
// gradient creates no autograd graph.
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

  // A group of this rank alone.
  Axial() = default;
  // Ranks 0 to size - 1 are group 0, and so on. `size` must divide the world's.
  static Axial OfConsecutive(World& world, int size);
  // The group along the layout's axial axis.
  static Axial Of(World& world, const Layout& layout);

  // While the Axial is off, these three describe a group of this rank alone, and the collectives
  // below move no data.
  const Group& group() const { return is_on_ ? group_ : alone_; }
  int size() const { return group().size(); }
  int rank() const { return group().rank(); }
  // Which of the job's axial groups this is.
  int group_index() const { return group_index_; }

  // The shardings to pass to layers, which use them to give each weight its full gradient.
  Sharding ByRows(at::IntArrayRef whole_shape) const;
  Sharding ByColumns(at::IntArrayRef whole_shape) const;

  // All-to-alls between row and column sharding. Each takes the full size of the dim that is
  // sharded on entry. The Start variants are asynchronous.
  at::Tensor RowToCol(const at::Tensor& x, int64_t rows) const;
  at::Tensor ColToRow(const at::Tensor& x, int64_t columns) const;
  Pending StartRowToCol(const at::Tensor& x, int64_t rows) const;
  Pending StartColToRow(const at::Tensor& x, int64_t columns) const;

  // The functions of autograd/collectives.h, on this group.
  at::Tensor Scatter(const at::Tensor& x, int64_t dim) const;
  at::Tensor Gather(const at::Tensor& x, int64_t dim, int64_t size) const;
  at::Tensor GatherPartial(const at::Tensor& x, int64_t dim, int64_t size) const;
  at::Tensor Copy(const at::Tensor& x) const;
  at::Tensor Reduce(const at::Tensor& x) const;
  at::Tensor Broadcast(const at::Tensor& x, int root) const;

  // Return a copy that is switched off or on.
  Axial Off() const;
  Axial On() const;

  // A region gets a tensor and the Axial to use for it. It must keep the size of `dim`.
  using Region = std::function<at::Tensor(const at::Tensor&, const Axial&)>;
  // All-gathers `x`, which is sharded along `dim`, runs `region` replicated, and shards the result.
  at::Tensor WhileOff(const at::Tensor& x, int64_t dim, int64_t size, const Region& region) const;
  // Runs `region` on this rank's shard of a replicated `x`, and all-gathers the result. Throws if
  // this Axial is already on.
  at::Tensor WhileOn(const at::Tensor& x, int64_t dim, const Region& region) const;

 private:
  Group group_;
  Group alone_;
  int group_index_ = 0;
  bool is_on_ = true;
};

}  // namespace tessera
