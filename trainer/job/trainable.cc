#include "trainer/job/trainable.h"

#include <algorithm>

#include "base/name_patterns.h"
#include "parallel/bounds.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/job/named_layers.h"

namespace tessera {
namespace {

absl::Status AddAdapters(Model& model, const LoraOptions& lora) {
  const Layers<LinearBase> layers(model);
  std::vector<std::string> names = LinearLayersOfBlocks(model, layers);
  if (!lora.modules.empty()) {
    TESSERA_ASSIGN_OR_RETURN(
        const std::set<std::string> chosen,
        ChooseNames("lora.modules", lora.modules, layers.names, "the linear layers"));
    names.assign(chosen.begin(), chosen.end());
  }
  if (names.empty()) {
    return BadInput("lora is set, but the model's blocks have no linear layer of ours.");
  }
  for (const std::string& name : names)
    layers.by_name.at(name)->AddAdapter(lora.rank, lora.scale());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<LoraOptions>> LoraOptions::From(const config::Config& config) {
  constexpr int64_t kMaxRank = 1 << 16;
  if (!config.has_lora()) return std::nullopt;
  const config::Lora& lora = config.lora();
  TESSERA_RETURN_IF_ERROR(CheckBounds({{"lora.rank", lora.rank(), 1, kMaxRank}}));
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({{"lora.alpha", lora.alpha()}}));
  return LoraOptions{lora.rank(), lora.alpha(), {lora.modules().begin(), lora.modules().end()}};
}

absl::StatusOr<std::set<std::string>> ChooseTrainable(Model& model,
                                                      const std::optional<LoraOptions>& lora,
                                                      const UpdateOptions& update) {
  if (lora) TESSERA_RETURN_IF_ERROR(AddAdapters(model, *lora));
  std::set<std::string> frozen;
  bool trains_any = false;
  for (const Parameter& parameter : ListParameters(model)) {
    const ParameterGroup* const group = update.GroupOf(parameter.name);
    const bool is_base = lora && !IsAdapterFactor(parameter.name);
    if (group != nullptr ? group->frozen.value_or(is_base) : is_base) {
      parameter.tensor.requires_grad_(false);
      frozen.insert(parameter.name);
    }
    trains_any |= parameter.tensor.requires_grad();
  }
  if (trains_any || frozen.empty()) return frozen;
  return BadInput("optimizer.groups freezes every parameter, so there is nothing to train.");
}

bool Freezes(const config::Config& config) {
  return config.has_lora() ||
         std::ranges::any_of(config.optimizer().groups(), &config::ParameterGroup::frozen);
}

void UseAdapters(const Model& model, bool uses) {
  for (const auto& [name, layer] : Layers<LinearBase>(model).by_name) layer->set_uses_adapter(uses);
}

}  // namespace tessera
