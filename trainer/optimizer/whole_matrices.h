// Applies a function of whole matrices to matrices that are sharded and replicated over the ranks.
//
// Each matrix has one owner among the ranks that hold it, chosen so that all have about equal work.
// Its shards travel to that owner one process group at a time, and the result goes back the same
// way, to every replica. The matrices go in rounds, each with one all-to-all for each group and
// direction, which run while other rounds are computed.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "trainer/optimizer/held_parameter.h"

namespace tessera {

struct WholeMatrixMap {
  // A collective. `matrices` are the same on all ranks of a pipeline stage, and the callbacks get
  // an index into them. They are called once for each matrix of which this rank has any elements.
  void Run(const std::vector<const HeldParameter*>& matrices) const;

  // Returns this rank's shard of an input, in any shape and with the dtype and device of `options`.
  std::function<at::Tensor(size_t)> read;
  // Maps [matrices, rows, columns] to the same shape. Its cost is taken to be that of Muon's.
  std::function<at::Tensor(const at::Tensor&)> compute;
  // Gets this rank's shard of a result, flat.
  std::function<void(size_t, const at::Tensor&)> write;

  at::TensorOptions options;
  int64_t batch_elements = 1 << 25;  // The most that `compute` gets, unless one matrix has more.
};

}  // namespace tessera
