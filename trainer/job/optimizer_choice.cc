#include "trainer/job/optimizer_choice.h"

#include <set>
#include <vector>

#include "parallel/status.h"
#include "trainer/optimizer/muon.h"

namespace tessera {
namespace {

// The experts' biases are stacked into two dims.
bool IsMatrix(const Parameter& parameter) {
  return parameter.sharding.whole_shape().size() == 2 && !parameter.name.ends_with("bias");
}

std::set<const c10::TensorImpl*> InBlocks(Model& model) {
  std::set<const c10::TensorImpl*> found;
  for (const Stage& stage : model.Stages()) {
    if (!stage.is_block) continue;
    for (const at::Tensor& parameter : stage.parameters)
      found.insert(parameter.unsafeGetTensorImpl());
  }
  return found;
}

}  // namespace

absl::StatusOr<OptimizerChoice> ChooseOptimizers(Model& model,
                                                 const std::shared_ptr<Optimizer>& usual,
                                                 const Settings& settings, at::Device device) {
  const std::vector<Parameter> parameters = ListParameters(model);
  TESSERA_RETURN_IF_ERROR(settings.update.CheckGroups(parameters));
  OptimizerChoice choice;
  for (const Parameter& parameter : parameters) {
    if (parameter.tensor.requires_grad()) choice[parameter.name] = usual;
  }
  if (!settings.muon) return choice;

  MuonOptions options = *settings.muon;
  options.device = device;
  const auto muon = std::make_shared<Muon>(options);
  const std::set<const c10::TensorImpl*> in_blocks = InBlocks(model);
  std::set<const ParameterGroup*> with_muon;  // Null stands for no group.
  for (const Parameter& parameter : parameters) {
    if (!parameter.tensor.requires_grad() || !IsMatrix(parameter)) continue;
    const ParameterGroup* const group = settings.update.GroupOf(parameter.name);
    const bool by_default = in_blocks.contains(parameter.tensor.unsafeGetTensorImpl());
    if (!(group != nullptr ? group->uses_muon.value_or(by_default) : by_default)) continue;
    choice[parameter.name] = muon;
    with_muon.insert(group);
  }
  for (const ParameterGroup& group : settings.update.groups) {
    if (group.uses_muon != true || with_muon.contains(&group)) continue;
    return BadInput("optimizer.groups gives \"", group.pattern,
                    "\" to Muon, but it has no matrix.");
  }
  if (!with_muon.empty()) return choice;
  return BadInput(
      "optimizer.muon is set, but gets no parameter. By default it takes the trainable matrices of "
      "the model's blocks.");
}

}  // namespace tessera
