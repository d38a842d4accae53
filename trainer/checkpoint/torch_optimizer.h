// Saves and loads the state of libtorch's SGD, Adam, AdamW, RMSprop and Adagrad with a checkpoint.
//
//   checkpoints.StartSave(WithOptimizer(model.State(), optimizer), {step});
//   LoadWithOptimizer(checkpoint, model.State(), optimizer);
//
// The state is stored under names such as optimizer/exp_avg/PARAMETER. Options, such as the
// learning rate, are not saved. Both functions throw for any other optimizer, or if the optimizer
// updates a tensor that is not in `model`.
#pragma once

#include <torch/optim/optimizer.h>

#include "absl/status/status.h"
#include "parallel/shard.h"
#include "trainer/checkpoint/checkpoint.h"

namespace tessera {

// Returns `model` with the shards of the optimizer's state appended.
Shards WithOptimizer(Shards model, const torch::optim::Optimizer& optimizer);

// Loads the model and the optimizer's state. A collective. The optimizer need not have taken a
// step.
absl::Status LoadWithOptimizer(const Checkpoint& checkpoint, Shards model,
                               torch::optim::Optimizer& optimizer);

}  // namespace tessera
