#include "trainer/job/open_fold.h"

#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/base/json.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {
namespace {

// Each list is applied to the outcome of the one before.
std::vector<TensorRules> Passes() {
  TensorRules parts = {{"blocks.*", "evoformer.blocks.*"}, {"linear.*", "evoformer.linear.*"}};
  for (const char* const pattern :
       {"recycling_embedder.*", "template_*", "extra_msa_*", "structure_module.*",
        "aux_heads.plddt.*", "aux_heads.experimentally_resolved.*", "aux_heads.tm.*"}) {
    parts.push_back({.pattern = pattern, .skip = true});
  }
  return {{{"module.*", "*"}},  // From DeepSpeed.
          {{"model.*", "*"}},   // From Lightning.
          parts,
          {{"*.core.tri_*", "*.pair_stack.tri_*"},
           {"*.core.pair_transition.*", "*.pair_stack.pair_transition.*"},
           {"*.core.*", "*.*"}}};
}

}  // namespace

absl::Status AdoptOpenFoldNames(StoredTensors& stored) {
  for (const TensorRules& rules : Passes()) {
    for (auto& [name, tensor] : std::exchange(stored.tensors, {})) {
      const Ruling ruling = Apply(rules, name);
      if (!ruling.skip && !stored.tensors.emplace(ruling.name, std::move(tensor)).second) {
        return BadInput("The weights have ", ruling.name, " under two names.");
      }
    }
  }
  return absl::OkStatus();
}

bool IsBesideStack(const std::string& name) {
  return name.starts_with("input_embedder.") || name.starts_with("aux_heads.");
}

std::string OpenFoldConfig(const EvoformerOptions& options) {
  const Json json = {{"no_blocks", options.blocks},
                     {"c_m", options.msa_dim},
                     {"c_z", options.pair_dim},
                     {"c_s", options.single_dim},
                     {"no_heads_msa", options.msa_heads},
                     {"c_hidden_msa_att", options.msa_head_dim},
                     {"no_heads_pair", options.pair_heads},
                     {"c_hidden_pair_att", options.pair_head_dim},
                     {"c_hidden_mul", options.multiplication_dim},
                     {"c_hidden_opm", options.outer_product_dim},
                     {"transition_n", options.transition_factor},
                     {"msa_dropout", options.msa_dropout},
                     {"pair_dropout", options.pair_dropout}};
  return json.dump(2) + "\n";
}

}  // namespace tessera
