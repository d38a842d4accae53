#include "trainer/job/layer_plan.h"

#include <algorithm>
#include <map>

#include "base/name_patterns.h"
#include "models/layers/linear.h"
#include "parallel/status.h"
#include "trainer/job/named_layers.h"

namespace tessera {
namespace {

absl::Status Restyle(const std::vector<LayerPlan::Rule>& rules, Layers<Styled> layers,
                     const Group& tensor) {
  for (const auto& [pattern, style] : rules) {
    TESSERA_ASSIGN_OR_RETURN(
        const auto chosen,
        ChooseNames(
            "tensor.layer_plan", {pattern}, layers.names,
            "the layers that a plan reaches, which leaves out experts and a tied output layer"));
    const size_t before = layers.by_name.size();
    for (const std::string& name : chosen) {
      const auto layer = layers.by_name.extract(name);
      const absl::Status status = layer ? layer.mapped()->Restyle(style, tensor) : absl::OkStatus();
      if (!status.ok()) {
        return BadInput("tensor.layer_plan has \"", pattern, "\", which matches ", name, ", but ",
                        status.message());
      }
    }
    if (layers.by_name.size() == before) {
      return BadInput("tensor.layer_plan has \"", pattern,
                      "\", but earlier rules take all that it matches. Put it before them.");
    }
  }
  for (const auto& [name, layer] : layers.by_name) {
    if (layer->splits_weight()) {
      TESSERA_RETURN_IF_ERROR(layer->Restyle({Style::kReplicated}, tensor));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> EnableFp8(Model& model,
                                                const std::vector<std::string>& skipped,
                                                const Group& scales) {
  Layers<LinearBase> layers(model);
  layers.names = LinearLayersOfBlocks(model, layers);
  TESSERA_ASSIGN_OR_RETURN(const auto left,
                           ChooseNames("fp8.skip_modules", skipped, layers.names,
                                       "the blocks' linear layers, which alone use fp8"));
  std::set<std::string> weights;
  for (const std::string& name : layers.names) {
    if (left.contains(name)) continue;
    layers.by_name[name]->EnableFp8(scales);
    weights.insert(name + ".weight");
  }
  if (weights.empty()) {
    return BadInput("fp8.enabled is true, but the model's blocks have no linear layer",
                    skipped.empty() ? " of ours." : " that fp8.skip_modules leaves.");
  }
  return weights;
}

}  // namespace

absl::StatusOr<std::set<std::string>> LayerPlan::ApplyTo(Model& model, const Group& tensor,
                                                         const Group& scales) const {
  const Layers<Styled> layers(model);
  if (!rules.empty()) TESSERA_RETURN_IF_ERROR(Restyle(rules, layers, tensor));
  if (async) {
    if (std::ranges::none_of(Layers<ParallelLinear>(model).by_name,
                             [](const auto& layer) { return layer.second->splits_weight(); })) {
      return BadInput(
          "tensor.enable_async is true, but no linear layer is column-wise or row-wise.");
    }
    for (const auto& [name, layer] : layers.by_name) layer->EnableAsync();
  }
  return fp8 ? EnableFp8(model, fp8_skipped, scales) : std::set<std::string>();
}

}  // namespace tessera
