// Options for a linear layer's matmuls: which kernels to use, and whether to use fp8.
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
  // If set, inputs and weights are quantized to E4M3, and gradients to E5M2. Each tensor has one
  // scale across this group, which should span all ranks that have a shard of the tensor. Agreeing
  // on the scales takes a small all-reduce in forward and another in backward, so all ranks of the
  // group must run the same matmuls.
  std::optional<Group> fp8;
};

}  // namespace tessera
