// The forward of a linear layer under any Style: its collectives and its matmul.
//
//   // Both layers share one all-gather of x. Each result is [batch, sequence, hidden / tp].
//   both = Project({gate->AsProjection(), up->AsProjection()}, x, from, Placement::Split(-1));
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "autograd/matmul_options.h"
#include "autograd/ops/ops.h"
#include "models/layers/style.h"
#include "parallel/group.h"
#include "parallel/range.h"
#include "parallel/sharding.h"

namespace tessera {

struct Projection {
  // The placement along `group` that the layer naturally produces for an input sharded as `from`.
  Placement Gives(const Sharding& from) const;

  at::Tensor weight;  // This rank's shard of [outputs, inputs], according to `style`.
  at::Tensor bias;    // May be undefined.
  int64_t outputs = 0;
  Group group;
  Style style;
  MatmulOptions matmul;
  bool async = false;
  // If set, the output features that this rank gets from a split by feature, in place of its
  // SplitRange. A column-wise weight is then replicated.
  std::optional<Range> own_outputs;
  // LoRA's update, if any. `a` is split as the weight's columns are, and `b` as its rows.
  ops::LowRank adapter;
};

// Applies each projection to `x`, which is sharded as `from`, and returns the results placed as
// `to` along the projections' group. Consecutive projections with the same split, input layout and
// matmul options share the collectives on `x`.
std::vector<at::Tensor> Project(std::vector<Projection> projections, const at::Tensor& x,
                                const Sharding& from, Placement to);

// `x` times each weight, transposed, plus its bias and its adapter's update if those are defined.
std::vector<at::Tensor> MultiplyLocally(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                        const std::vector<at::Tensor>& biases,
                                        const MatmulOptions& options,
                                        const std::vector<ops::LowRank>& adapters = {});

}  // namespace tessera
