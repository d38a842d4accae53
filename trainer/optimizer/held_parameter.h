// A parameter as this rank holds it, with all that the optimizers need to know of it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>

#include "models/sharded_module.h"
#include "parallel/range.h"
#include "trainer/data_parallel/options.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

struct HeldParameter {
  // Rounds `values` to bfloat16, up or down with the probabilities that keep their expectation.
  // They are the `elements` of this rank's shard of the state `name`. The draw depends on the seed,
  // the names, the step and the place in the whole tensor, and so not on the layout.
  at::Tensor RoundState(const at::Tensor& values, const std::string& name, int64_t step,
                        Range elements) const;

  Parameter parameter;
  ShardPlacement placement;
  std::shared_ptr<Optimizer> optimizer;  // May be null if the parameter is frozen.
  at::Tensor rounded;  // Optional: a copy in the compute dtype, which each step keeps up to date.
  uint64_t seed = 0;
};

}  // namespace tessera
