// What the layers over grids, [batch, rows, columns, channels], have in common.
//
// Each gets this rank's part of a grid, and the Sharding that says how it is held. That must have
// an axis for the layer's tensor group, if that has more than one rank. A mask is whole on every
// rank, [batch, rows, columns], and is 0 or false where the grid is padded; an undefined one hides
// nothing. Every rank gets the whole gradient of each weight. Modules have OpenFold's names.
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

// Throws unless `x` is a grid that is held so, and whole along `dim`.
void CheckWholeAlong(int64_t dim, const at::Tensor& x, const Sharding& held, const char* layer);

// This rank's part of a mask, as [batch, rows, columns, 1] with these options.
at::Tensor LocalMask(const at::Tensor& mask, const Sharding& held,
                     const at::TensorOptions& options);

// For a layer with a bias, whose outputs start out as large as its `inputs` inputs.
LinearOptions ProjectionOptions(int64_t inputs, Kernels kernels, bool bias = true);
// For the last layer of a residual branch. It starts out small, but not at 0, which would leave the
// layers before it without a gradient to check.
LinearOptions OutputOptions(int64_t inputs, Kernels kernels);

}  // namespace grid
}  // namespace tessera
