// Finds a model's layers of one kind, for the settings that choose among them by name.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "models/layers/linear.h"
#include "models/model.h"

namespace tessera {

template <typename Layer>
struct Layers {
  explicit Layers(const Model& model) {
    for (const auto& item : model.named_modules("", /*include_self=*/false)) {
      if (auto* const layer = dynamic_cast<Layer*>(item.value().get())) {
        names.push_back(item.key());
        by_name[item.key()] = layer;
      }
    }
  }

  std::vector<std::string> names;  // In the model's order.
  std::map<std::string, Layer*> by_name;
};

// The names of those `layers` that are in the model's blocks.
inline std::vector<std::string> LinearLayersOfBlocks(Model& model,
                                                     const Layers<LinearBase>& layers) {
  std::set<const c10::TensorImpl*> in_blocks;
  for (const Stage& stage : model.Stages()) {
    if (!stage.is_block) continue;
    for (const at::Tensor& parameter : stage.parameters) {
      in_blocks.insert(parameter.unsafeGetTensorImpl());
    }
  }
  std::vector<std::string> names = layers.names;
  std::erase_if(names, [&](const std::string& name) {
    return !in_blocks.contains(layers.by_name.at(name)->weight().unsafeGetTensorImpl());
  });
  return names;
}

}  // namespace tessera
