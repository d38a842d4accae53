#include "trainer/job/open_fold.h"

#include <array>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {
namespace {

using google::protobuf::FieldDescriptor;

// EvoformerStack's arguments, each with our field.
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

std::string OpenFoldConfig(const config::Evoformer& evoformer) {
  const google::protobuf::Reflection& access = *config::Evoformer::GetReflection();
  Json json;
  for (const auto& [key, name] : kArguments) {
    const FieldDescriptor* const field = config::Evoformer::descriptor()->FindFieldByName(name);
    json[key] = IsReal(field) ? Json(access.GetDouble(evoformer, field))
                              : Json(access.GetInt64(evoformer, field));
  }
  return json.dump(2) + "\n";
}

absl::StatusOr<std::optional<config::Evoformer>> ReadOpenFoldConfig(const Json& json,
                                                                    const std::string& file) {
  if (!json.contains(kArguments[0].first)) return std::nullopt;
  const google::protobuf::Reflection& access = *config::Evoformer::GetReflection();
  config::Evoformer evoformer;
  for (const auto& [key, name] : kArguments) {
    if (!json.contains(key)) continue;
    const FieldDescriptor* const field = config::Evoformer::descriptor()->FindFieldByName(name);
    if (IsReal(field) ? !json[key].is_number() : !json[key].is_number_integer()) {
      return BadInput(file, ": ", key, " must be a ", IsReal(field) ? "number." : "whole number.");
    }
    IsReal(field) ? access.SetDouble(&evoformer, field, json[key])
                  : access.SetInt64(&evoformer, field, json[key]);
  }
  return evoformer;
}

}  // namespace tessera
