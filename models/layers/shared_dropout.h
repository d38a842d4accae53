// Dropout with one mask for all rows of a grid, or for all its columns.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autograd/random.h"
#include "parallel/sharding.h"

namespace tessera {

// Like Dropout, but all indices of `dim` share one mask, whichever ranks hold them.
at::Tensor SharedDropout(const at::Tensor& x, int64_t dim, double probability, const RandomKey& key,
                         Box box);

}  // namespace tessera
