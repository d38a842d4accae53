#include "trainer/families/openfold_names.h"

#include <utility>
#include <vector>

#include "parallel/status.h"

namespace tessera {

absl::Status AdoptOpenFoldNames(StoredTensors& stored, const TensorRules& more) {
  // Each list is applied to the result of the one before.
  const std::vector<TensorRules> passes = {
      {{"module.*", "*"}},  // From DeepSpeed.
      {{"model.*", "*"}},   // From Lightning.
      // From a bare EvoformerStack.
      {{"blocks.*", "evoformer.blocks.*"}, {"linear.*", "evoformer.linear.*"}},
      // From OpenFold 1.
      {{"*.core.tri_*", "*.pair_stack.tri_*"},
       {"*.core.pair_transition.*", "*.pair_stack.pair_transition.*"},
       {"*.core.*", "*.*"},
       {"template_angle_embedder.*", "template_embedder.template_single_embedder.*"},
       {"template_p*", "template_embedder.template_p*"},
       {"*_points.weight", "*_points.linear.weight"},
       {"*_points.bias", "*_points.linear.bias"}},
      more};
  for (const TensorRules& rules : passes) {
    for (auto& [name, tensor] : std::exchange(stored.tensors, {})) {
      const RuleMatch match = Apply(rules, name);
      if (!match.skip && !stored.tensors.emplace(match.name, std::move(tensor)).second) {
        return BadInput("The weights have ", match.name, " under two names.");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace tessera
