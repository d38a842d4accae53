// The state of libtorch's SGD, Adam, AdamW, RMSprop and Adagrad, in checkpoints.
//
//   checkpoints.StartSave(WithOptimizer(model.State(), optimizer), {step});
//   LoadWithOptimizer(checkpoint, model.State(), optimizer);
//
// It goes by names such as optimizer/exp_avg/PARAMETER. Options, such as the rate, are not saved.
// Both functions throw for any other optimizer, or if it updates a tensor that is not among
// `model`.
#pragma once

#include <torch/optim/optimizer.h>

#include "absl/status/status.h"
#include "parallel/shard.h"
#include "trainer/checkpoint/checkpoint.h"

namespace tessera {

Shards WithOptimizer(Shards model, const torch::optim::Optimizer& optimizer);

// The optimizer need not have taken a step. It is a collective.
absl::Status LoadWithOptimizer(const Checkpoint& checkpoint, Shards model,
                               torch::optim::Optimizer& optimizer);

}  // namespace tessera
