// Which of a model's parameters a config trains: LoRA's adapters, and frozen groups.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "models/model.h"
#include "trainer/optimizer/sharded_optimizer.h"

namespace tessera {

struct LoraOptions {
  // Returns nullopt for a config without `lora`.
  static absl::StatusOr<std::optional<LoraOptions>> From(const config::Config& config);

  double scale() const { return alpha / static_cast<double>(rank); }

  int64_t rank = 0;
  double alpha = 0;
  std::vector<std::string> modules;
};

// Adds the adapters to a model whose layers have their final styles, and freezes what `lora` and
// the groups of `update` say. Returns the names of the parameters that it has frozen.
absl::StatusOr<std::set<std::string>> ChooseTrainable(Model& model,
                                                      const std::optional<LoraOptions>& lora,
                                                      const UpdateOptions& update);

// Whether the config freezes anything.
bool Freezes(const config::Config& config);

// Switches all of the model's adapters on or off.
void UseAdapters(const Model& model, bool uses);

}  // namespace tessera
