// Conventions and helpers for the Evoformer's layers, which work on grids: tensors of shape
// [batch, rows, columns, channels].
//
// Each layer takes this rank's shard of a grid and its Sharding, `held`. The Sharding must have an
// axis for the layer's tensor group, if that group has more than one rank. A mask is
// [batch, rows, columns], unsharded on every rank, and is 0 or false where the grid is padded; an
// undefined mask hides nothing. Every rank gets the full gradient of each weight. Modules have
// OpenFold's names.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/ops/ops.h"
#include "models/layers/linear.h"
#include "parallel/sharding.h"

namespace tessera {

inline constexpr int64_t kRowDim = 1;
inline constexpr int64_t kColumnDim = 2;

namespace grid {

// Throws unless `x` is a grid that is sharded as `held`, with `dim` unsharded.
void CheckWholeAlong(int64_t dim, const at::Tensor& x, const Sharding& held, const char* layer);

// This rank's shard of a mask, as [batch, rows, columns, 1] with these options.
at::Tensor LocalMask(const at::Tensor& mask, const Sharding& held,
                     const at::TensorOptions& options);

// A view of this rank's rows of `x`, whose dim 1 is the grid's rows.
at::Tensor OwnRows(const at::Tensor& x, const Sharding& held);

// Adds up the `own` of the ranks that hold different parts of a grid. It is differentiable.
at::Tensor SumOverShards(at::Tensor own, const Sharding& held);

// The mask [batch, R, R] of the pairs of residues that both have a true `mask` [batch, R].
at::Tensor PairMask(const at::Tensor& mask);

// What attention adds to the logits of keys with this floating-point mask: 0 where it is 1.
at::Tensor KeyBias(const at::Tensor& mask);

// Options for a linear layer with `inputs` input features, initialized to preserve variance.
LinearOptions ProjectionOptions(int64_t inputs, Kernels kernels, bool bias = true);
// Options for the last layer of a residual branch. Its weights start small, but not at 0, which
// would leave the layers before it without a gradient to check.
LinearOptions OutputOptions(int64_t inputs, Kernels kernels);

}  // namespace grid
}  // namespace tessera
