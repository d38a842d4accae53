// Decides which optimizer takes each of a model's parameters.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "trainer/job/settings.h"
#include "trainer/optimizer/optimizer.h"

namespace tessera {

// By the names of the trainable parameters.
using OptimizerChoice = std::map<std::string, std::shared_ptr<Optimizer>>;

// `usual` takes all that Muon does not. It is an error if a parameter group or Muon gets nothing.
absl::StatusOr<OptimizerChoice> ChooseOptimizers(Model& model,
                                                 const std::shared_ptr<Optimizer>& usual,
                                                 const Settings& settings, at::Device device);

}  // namespace tessera
