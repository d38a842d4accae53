// How a linear layer multiplies.
#pragma once

#include <optional>

#include "autograd/ops/ops.h"
#include "parallel/group.h"

namespace tessera {

struct MatmulOptions {
  bool IsLike(const MatmulOptions& other) const {
    return kernels == other.kernels && fp8.has_value() == other.fp8.has_value();
  }

  Kernels kernels = Kernels::kFast;
  // If set, inputs and weights are rounded to E4M3, and gradients to E5M2. Each tensor has one
  // scale over this group, which should span all ranks that have a part of it. That takes a small
  // collective in forward, and one in backward, so all of those ranks must run the same products.
  std::optional<Group> fp8;
};

}  // namespace tessera
