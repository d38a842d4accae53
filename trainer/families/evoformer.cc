// Registers the Evoformer with the trainer: its config, and the import and export of OpenFold's
// weights.
#include "models/evoformer/evoformer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "parallel/status.h"
#include "trainer/checkpoint/rules.h"
#include "trainer/config/options.h"
#include "trainer/families/built_ins.h"
#include "trainer/families/openfold_names.h"

namespace tessera {
namespace {

using google::protobuf::FieldDescriptor;

// The arguments of OpenFold's EvoformerStack, each with the matching field of config::Evoformer.
constexpr auto kArguments =
    std::to_array<std::pair<const char*, const char*>>({{"no_blocks", "blocks"},
                                                        {"c_m", "msa_dim"},
                                                        {"c_z", "pair_dim"},
                                                        {"c_s", "single_dim"},
                                                        {"no_heads_msa", "msa_heads"},
                                                        {"c_hidden_msa_att", "msa_head_dim"},
                                                        {"no_heads_pair", "pair_heads"},
                                                        {"c_hidden_pair_att", "pair_head_dim"},
                                                        {"c_hidden_mul", "multiplication_dim"},
                                                        {"c_hidden_opm", "outer_product_dim"},
                                                        {"transition_n", "transition_factor"},
                                                        {"msa_dropout", "msa_dropout"},
                                                        {"pair_dropout", "pair_dropout"}});

bool IsReal(const FieldDescriptor* field) {
  return field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE;
}

// Drops the parts of AlphaFold2 that are not the trunk.
TensorRules OnlyTheTrunk() {
  TensorRules rules;
  for (const char* const pattern :
       {"recycling_embedder.*", "template_*", "extra_msa_*", "structure_module.*",
        "aux_heads.plddt.*", "aux_heads.experimentally_resolved.*", "aux_heads.tm.*"}) {
    rules.push_back({.pattern = pattern, .skip = true});
  }
  return rules;
}

// Whether a weight belongs to the input embedding or to the heads.
bool IsBesideStack(const std::string& name) {
  return name.starts_with("input_embedder.") || name.starts_with("aux_heads.");
}

absl::Status ImportOpenFoldWeights(const config::Evoformer& /*evoformer*/,
                                   ImportedWeights& weights) {
  TESSERA_RETURN_IF_ERROR(AdoptOpenFoldNames(weights.stored, OnlyTheTrunk()));
  // A bare stack gets a new embedding and new heads.
  if (std::ranges::none_of(weights.stored.tensors,
                           [](const auto& tensor) { return IsBesideStack(tensor.first); })) {
    weights.may_be_missing = IsBesideStack;
  }
  return absl::OkStatus();
}

// config.json has the sizes under the names of EvoformerStack's arguments.
absl::Status ExportEvoformer(const config::Evoformer& evoformer, ExportedModel& exported) {
  const google::protobuf::Reflection& access = *config::Evoformer::GetReflection();
  exported.config = Json::object();
  for (const auto& [key, name] : kArguments) {
    const FieldDescriptor* const field = config::Evoformer::descriptor()->FindFieldByName(name);
    exported.config[key] = IsReal(field) ? Json(access.GetDouble(evoformer, field))
                                         : Json(access.GetInt64(evoformer, field));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ImportOpenFoldConfig(const Json& json, const std::string& file,
                                          config::Evoformer& evoformer) {
  if (!json.contains(kArguments[0].first)) return false;
  const google::protobuf::Reflection& access = *config::Evoformer::GetReflection();
  for (const auto& [key, name] : kArguments) {
    if (!json.contains(key)) continue;
    const FieldDescriptor* const field = config::Evoformer::descriptor()->FindFieldByName(name);
    if (IsReal(field) ? !json[key].is_number() : !json[key].is_number_integer()) {
      return BadInput(file, ": ", key, " must be a ", IsReal(field) ? "number." : "whole number.");
    }
    IsReal(field) ? access.SetDouble(&evoformer, field, json[key])
                  : access.SetInt64(&evoformer, field, json[key]);
  }
  return true;
}

}  // namespace

void AddEvoformer(Registry& registry) {
  registry.AddModel<config::Evoformer>(
      [](const config::Evoformer& evoformer, const ModelLayout& layout) {
        return MakeEvoformer(OptionsFrom<EvoformerOptions>(evoformer), layout);
      },
      {.import_config = ImportOpenFoldConfig,
       .import_weights = ImportOpenFoldWeights,
       .export_model = ExportEvoformer,
       .fill_defaults = FillDefaults<EvoformerOptions>});
}

}  // namespace tessera
