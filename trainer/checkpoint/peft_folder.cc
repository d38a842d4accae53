#include "trainer/checkpoint/peft_folder.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <regex>
#include <set>
#include <utility>

#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/json.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPeftWeights = "adapter_model.safetensors";
constexpr const char* kKeyPrefix = "base_model.model.";

// An update b * a. For PEFT's layers, they have a first dim of experts.
struct Factors {
  at::Tensor a;
  at::Tensor b;
};

StoredTensor InMemory(const at::Tensor& x) {
  return StoredTensor::Computed(
      x.scalar_type(), x.sizes().vec(), [x](const StoredTensor::Ranges& part) {
        return x.slice(0, part[0].begin, part[0].end).slice(1, part[1].begin, part[1].end);
      });
}

absl::StatusOr<at::Tensor> ReadMatrix(const StoredTensors& stored, const std::string& name) {
  const std::vector<int64_t>& shape = stored.tensors.at(name).shape;
  if (shape.size() != 2 || shape[0] == 0 || shape[1] == 0) return BadInput(name, " is no matrix.");
  TESSERA_ASSIGN_OR_RETURN(const at::Tensor matrix, stored.ReadWhole(name));
  return matrix.to(at::promoteTypes(matrix.scalar_type(), at::kFloat));
}

int64_t OutputsOf(const PeftLayer& layer, size_t parts) {
  int64_t outputs = 0;
  for (size_t i = 0; i < parts; ++i) outputs += layer.parts[0][i].outputs;
  return outputs;
}

// A view of the rows of `b` [outputs, rank] that belong to one part of the layer, as
// [groups, rows, rank].
at::Tensor RowsOfPart(const at::Tensor& b, const PeftLayer& layer, size_t part) {
  return b.unflatten(0, {layer.groups, -1})
      .slice(1, OutputsOf(layer, part) / layer.groups, OutputsOf(layer, part + 1) / layer.groups);
}

// The name by which PEFT's config refers to the layer.
std::string TargetOf(const PeftLayer& layer) {
  return layer.parameter.empty() ? layer.module : layer.module + "." + layer.parameter;
}

// Joins the adapters of a layer's parts. Returns nullopt if none has one.
absl::StatusOr<std::optional<Factors>> Join(const PeftLayer& layer, const Adapter& adapter) {
  const auto is_adapted = [&](size_t expert, size_t part) {
    return adapter.factors.tensors.contains(layer.parts[expert][part].layer + kAdapterA);
  };
  std::set<size_t> adapted;
  for (size_t expert = 0; expert < layer.parts.size(); ++expert) {
    for (size_t part = 0; part < layer.parts[expert].size(); ++part) {
      if (is_adapted(expert, part)) adapted.insert(part);
    }
  }
  if (adapted.empty()) return std::nullopt;
  const int64_t experts = std::ssize(layer.parts);
  const int64_t rank = adapter.rank * std::ssize(adapted);
  Factors joined{at::zeros({experts, rank, layer.inputs}),
                 at::zeros({experts, OutputsOf(layer, layer.parts[0].size()), rank})};
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int64_t end = 0; const size_t part : adapted) {
      const int64_t first = std::exchange(end, end + adapter.rank);
      if (!is_adapted(expert, part)) continue;
      const std::string& own = layer.parts[expert][part].layer;
      TESSERA_ASSIGN_OR_RETURN(const at::Tensor a, ReadMatrix(adapter.factors, own + kAdapterA));
      TESSERA_ASSIGN_OR_RETURN(const at::Tensor b, ReadMatrix(adapter.factors, own + kAdapterB));
      joined.a[expert].slice(0, first, end).copy_(a);
      RowsOfPart(joined.b[expert], layer, part)
          .slice(2, first, end)
          .copy_(b.unflatten(0, {layer.groups, -1}));
    }
  }
  return joined;
}

// PEFT's adapter_config.json. A value of the wrong type throws.
struct PeftConfig {
  static absl::StatusOr<PeftConfig> Read(const fs::path& folder) {
    TESSERA_ASSIGN_OR_RETURN(Json json, ReadJsonObject(folder / kAdapterConfig));
    const auto refuse = [&](const char* key) {
      return BadInput((folder / kAdapterConfig).string(), ": ", key, " is ", DumpJson(json[key]),
                      ", but only plain LoRA is supported. Merge the adapter with PEFT first.");
    };
    if (json["peft_type"] != "LORA") return refuse("peft_type");
    for (const char* const key : {"use_dora", "use_qalora", "lora_bias", "layer_replication",
                                  "alora_invocation_tokens", "arrow_config", "use_bdlora"}) {
      if (!json[key].is_null() && json[key] != false) return refuse(key);
    }
    // Most other ways to initialize an adapter change its base.
    const Json& init = json["init_lora_weights"];
    if (init.is_string() && init != "gaussian" && init != "eva" && init != "orthogonal") {
      return refuse("init_lora_weights");
    }
    for (const char* const key : {"r", "lora_alpha"}) {
      if (!json[key].is_number() || json[key] <= 0) return refuse(key);
    }
    return PeftConfig{std::move(json)};
  }

  double ScaleOf(const std::string& target, int64_t rank) const {
    double alpha = json["lora_alpha"];
    const Json patterns = json.value("alpha_pattern", Json());
    for (const auto& [pattern, value] : patterns.items()) {
      if (!std::regex_match(target, std::regex("(.*\\.)?(" + pattern + ")"))) continue;
      alpha = value;
      break;
    }
    const auto size = static_cast<double>(rank);
    return alpha / (json.value("use_rslora", Json()) == true ? std::sqrt(size) : size);
  }

  Json json;
};

// The layer that a key of PEFT's file belongs to. The adapters of a module's several parameters
// have the same name but for their depth in "base_layer", so their shapes tell them apart.
absl::StatusOr<PeftLayer> FindLayer(std::string_view key, const Factors& stored,
                                    const std::multimap<std::string, const PeftLayer*>& layers) {
  absl::ConsumePrefix(&key, kKeyPrefix);
  while (absl::ConsumeSuffix(&key, ".base_layer")) continue;
  const std::string module(key);
  const auto [first, end] = layers.equal_range(module);
  const int64_t inputs = stored.a.size(1);
  const int64_t outputs = stored.b.size(0);
  const bool have_one_rank = stored.a.size(0) == stored.b.size(1);
  if (first == end && have_one_rank) {
    return PeftLayer{.module = module, .inputs = inputs, .parts = {{{module, outputs}}}};
  }
  for (auto entry = first; entry != end && have_one_rank; ++entry) {
    const PeftLayer& layer = *entry->second;
    if (layer.inputs == inputs && OutputsOf(layer, layer.parts[0].size()) == outputs &&
        stored.a.size(0) % std::ssize(layer.parts) == 0) {
      return layer;
    }
  }
  return BadInput("The adapter of ", module, " has the shapes ", c10::str(stored.a.sizes()),
                  " and ", c10::str(stored.b.sizes()), ", which do not fit this base model.");
}

// Returns each of Tessera's layers with its update, in which `b` includes the scale.
absl::StatusOr<std::map<std::string, Factors>> Split(const StoredTensors& stored,
                                                     const PeftConfig& config,
                                                     const PeftLayers& layers) {
  std::multimap<std::string, const PeftLayer*> by_module;
  for (const PeftLayer& layer : layers) by_module.emplace(layer.module, &layer);
  std::map<std::string, Factors> updates;
  for (const std::string& key : AdaptedLayers(stored)) {
    Factors all;
    TESSERA_ASSIGN_OR_RETURN(all.a, ReadMatrix(stored, key + kAdapterA));
    TESSERA_ASSIGN_OR_RETURN(all.b, ReadMatrix(stored, key + kAdapterB));
    TESSERA_ASSIGN_OR_RETURN(const PeftLayer layer, FindLayer(key, all, by_module));
    const int64_t experts = std::ssize(layer.parts);
    const int64_t rank = all.a.size(0) / experts;
    all = {all.a.view({experts, rank, -1}), all.b.view({-1, rank, experts}).permute({2, 0, 1}) *
                                                config.ScaleOf(TargetOf(layer), rank)};
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (size_t part = 0; part < layer.parts[expert].size(); ++part) {
        Factors own{all.a[expert], RowsOfPart(all.b[expert], layer, part).flatten(0, 1)};
        // Joining leaves each part with columns of zeros for the other parts.
        if (rank > config.json["r"]) {
          const at::Tensor used = own.b.ne(0).any(0).nonzero().squeeze(1);
          own = {own.a.index_select(0, used), own.b.index_select(1, used)};
        }
        updates[layer.parts[expert][part].layer] = own;
      }
    }
  }
  return updates;
}

}  // namespace

bool IsPeftFolder(const fs::path& folder) {
  return Exists(folder / kAdapterConfig) && !HasPublishedWeights(folder);
}

absl::StatusOr<BaseName> ReadBaseName(const fs::path& folder) {
  TESSERA_ASSIGN_OR_RETURN(Json json, ReadJsonObject(folder / kAdapterConfig));
  const auto text = [&](const char* key) {
    return json[key].is_string() ? json[key].get<std::string>() : "";
  };
  return BaseName{text("base_model_name_or_path"), text("revision")};
}

absl::StatusOr<Adapter> ReadPeftFolder(const fs::path& folder, const PeftLayers& layers,
                                       int64_t rank, double alpha) {
  TESSERA_ASSIGN_OR_RETURN(const PeftConfig config, PeftConfig::Read(folder));
  TESSERA_ASSIGN_OR_RETURN(const StoredTensors stored, OpenSafetensors(folder / kPeftWeights));
  if (2 * AdaptedLayers(stored).size() != stored.tensors.size() || stored.tensors.empty()) {
    const auto other = std::ranges::find_if(
        stored.tensors, [](const auto& tensor) { return !IsAdapterFactor(tensor.first); });
    return BadInput((folder / kPeftWeights).string(),
                    " must hold only both factors of each adapter",
                    other == stored.tensors.end() ? "" : ", but has " + other->first,
                    ". Merge the adapter with PEFT first.");
  }
  std::map<std::string, Factors> updates;
  try {
    TESSERA_ASSIGN_OR_RETURN(updates, Split(stored, config, layers));
  } catch (const Json::exception&) {
    return BadInput((folder / kAdapterConfig).string(), ": alpha_pattern must hold numbers.");
  } catch (const std::regex_error&) {
    return BadInput((folder / kAdapterConfig).string(), ": alpha_pattern has a bad pattern.");
  }
  const auto usual = config.json["r"].get<int64_t>();
  int64_t needed = 1;
  for (const auto& [layer, update] : updates) needed = std::max(needed, update.a.size(0));
  if (rank > 0 && rank < needed) {
    return BadInput("lora.rank is ", rank, ", but the adapter in ", folder.string(), " needs ",
                    needed, ". Leave it out.");
  }
  Adapter adapter{.rank = rank > 0 ? rank : needed, .factors = {folder}};
  adapter.alpha = alpha > 0 ? alpha : config.ScaleOf("", usual) * static_cast<double>(adapter.rank);
  // Rows of zeros would never learn, so new ones start at random, as in a new adapter.
  at::Generator random = at::detail::createCPUGenerator();
  for (const auto& [layer, update] : updates) {
    const int64_t spare = adapter.rank - update.a.size(0);
    const double bound = 1 / std::sqrt(static_cast<double>(update.a.size(1)));
    const at::Tensor fresh = update.a.new_empty({spare, update.a.size(1)});
    adapter.factors.tensors[layer + kAdapterA] =
        InMemory(at::cat({update.a, fresh.uniform_(-bound, bound, random)}));
    adapter.factors.tensors[layer + kAdapterB] =
        InMemory(at::cat({update.b, update.b.new_zeros({update.b.size(0), spare})}, 1) /
                 (adapter.alpha / static_cast<double>(adapter.rank)));
  }
  return adapter;
}

absl::Status WritePeftFolder(const fs::path& folder, const Adapter& adapter,
                             const PeftLayers& layers, const BaseName& base, at::ScalarType dtype,
                             SideFiles files) {
  PeftLayers written = layers;
  std::erase_if(written, [](const PeftLayer& layer) { return layer.is_legacy; });
  std::set<std::string> listed;
  for (const PeftLayer& layer : written) {
    for (const auto& expert : layer.parts) {
      for (const PeftLayer::Part& part : expert) listed.insert(part.layer);
    }
  }
  const auto& own = adapter.factors.tensors;
  for (const std::string& layer : AdaptedLayers(adapter.factors)) {
    if (listed.contains(layer)) continue;
    written.push_back({.module = layer,
                       .inputs = own.at(layer + kAdapterA).shape[1],
                       .parts = {{{layer, own.at(layer + kAdapterB).shape[0]}}}});
  }
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json config = {{"peft_type", "LORA"},
                 {"task_type", files.contains(kModelConfig) ? Json("CAUSAL_LM") : Json()},
                 {"base_model_name_or_path", or_null(base.name)},
                 {"revision", or_null(base.revision)},
                 {"r", adapter.rank},
                 {"lora_alpha", adapter.alpha},
                 {"target_modules", Json::array()},
                 {"inference_mode", true}};
  StoredTensors weights;
  std::map<std::string, std::string> wrappers;  // The next key of each module.
  for (const PeftLayer& layer : std::views::reverse(written)) {
    TESSERA_ASSIGN_OR_RETURN(const std::optional<Factors> joined, Join(layer, adapter));
    if (!joined) continue;
    std::string& key = wrappers.try_emplace(layer.module, kKeyPrefix + layer.module).first->second;
    weights.tensors[key + kAdapterA] = InMemory(joined->a.flatten(0, 1));
    weights.tensors[key + kAdapterB] = InMemory(joined->b.permute({1, 2, 0}).flatten(1));
    key += ".base_layer";
    config[layer.parameter.empty() ? "target_modules" : "target_parameters"].push_back(
        TargetOf(layer));
    if (const int64_t parts = joined->a.size(1) / adapter.rank; parts > 1) {
      config["rank_pattern"][TargetOf(layer)] = parts * adapter.rank;
      config["alpha_pattern"][TargetOf(layer)] = static_cast<double>(parts) * adapter.alpha;
    }
  }
  files.erase(kModelConfig);
  files[kAdapterConfig] = config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  return WriteModelFolder(folder, weights, dtype, files, std::numeric_limits<int64_t>::max(),
                          kPeftWeights);
}

}  // namespace tessera
