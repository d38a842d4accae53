// The work of a linear layer under any style: its collectives and its product.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "autograd/matmul_options.h"
#include "models/layers/style.h"
#include "parallel/group.h"
#include "parallel/range.h"
#include "parallel/sharding.h"

namespace tessera {

struct Projection {
  // The placement along `group` that its result has if no more is asked for.
  Placement Gives(const Sharding& from) const;

  at::Tensor weight;  // This rank's part of [outputs, inputs], as the style has it.
  at::Tensor bias;    // It may be undefined.
  int64_t outputs = 0;
  Group group;
  Style style;
  MatmulOptions matmul;
  bool async = false;
  // What a split by feature gives this rank, in place of its SplitRange. A column-wise weight is
  // then whole.
  std::optional<Range> own_outputs;
};

// Applies each projection to `x`, which is held as `from`, and places the results as `to` along
// their group. Those that agree in all but their weights share the collectives on `x`.
std::vector<at::Tensor> Project(std::vector<Projection> projections, const at::Tensor& x,
                                const Sharding& from, Placement to);

// `x` times each weight, transposed, plus its bias if that is defined.
std::vector<at::Tensor> MultiplyLocally(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                        const std::vector<at::Tensor>& biases,
                                        const MatmulOptions& options);

}  // namespace tessera
