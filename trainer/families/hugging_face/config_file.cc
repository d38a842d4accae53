#include "trainer/families/hugging_face/config_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "configs/config.pb.h"
#include "parallel/bounds.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/config/options.h"
#include "trainer/families/hugging_face/quantized.h"

namespace tessera {
namespace {

// LlamaConfig's.
constexpr const char* kCommonDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048,
  "rms_norm_eps": 1e-6, "rope_theta": 1e4})";

Json DefaultsOf(const Family& family) {
  Json defaults = Json::parse(kCommonDefaults);
  defaults.update(Json::parse(family.defaults));
  return defaults;
}

const Family* FindFamily(const Json& json) {
  const auto family = std::ranges::find_if(AllFamilies(), [&](const Family& known) {
    return json.contains("model_type") && json["model_type"] == known.model_type;
  });
  return family != AllFamilies().end() ? &*family : nullptr;
}

// transformers chooses the class by model_type, so only a name with another head is refused.
bool HasOtherHead(const Json& architecture) {
  const std::string name = architecture.is_string() ? architecture.get<std::string>() : "";
  return absl::StrContains(name, "For") && !name.ends_with("ForCausalLM");
}

// One layer's options, without what only affects training, and with one spelling for each meaning.
std::map<std::string, std::string> MathsOf(LlamaOptions layer) {
  const LlamaOptions usual;
  layer.dropout = layer.embedding_dropout = layer.attention_dropout = 0;
  layer.init_std = usual.init_std;
  layer.depth_init = usual.depth_init;
  layer.pad_token_id = usual.pad_token_id;
  layer.qkv_bias &= !layer.attention_bias;
  layer.attention_scale = layer.attention_scale.value_or(1 / std::sqrt(HeadDim(layer)));
  if (layer.attends()) {
    layer.delta_net = {};
  } else {
    layer.qk_norm = usual.qk_norm;
    layer.attention_output_gate = usual.attention_output_gate;
  }
  if (layer.rope_dim == 0) {
    layer.rope_theta = usual.rope_theta;
    layer.rope_scaling = {};
  }
  layer.rope_scaling.attention_factor = layer.rope_scaling.Magnitude();
  MoeOptions& moe = layer.moe;
  moe.balance_weight = 0;
  if (moe.scores == RouterOptions::Scores::kSigmoid) moe.bias_update_rate = 0;
  if (moe.top_groups == moe.expert_groups) moe.top_groups = moe.expert_groups = 1;
  if (moe.experts > 0) layer.ffn_dim.reset();
  config::Llama message;
  FillFrom(layer, message);
  return Flatten(message);
}

// Some keys are reciprocals or roots of the options.
bool IsSameValue(const std::string& a, const std::string& b) {
  double x = 0;
  double y = 0;
  return a == b ||
         (absl::SimpleAtod(a, &x) && absl::SimpleAtod(b, &y) && std::abs(x - y) <= 1e-11 * x);
}

// Returns, by field, how the model that a family would read back differs from the `wanted` one.
std::map<std::string, std::string> Differences(const LlamaOptions& wanted,
                                               const LlamaOptions& read) {
  std::map<std::string, std::string> differences;
  for (int64_t i = 0; i < wanted.layers; ++i) {
    std::map<std::string, std::string> theirs = MathsOf(read.ForLayer(i));
    for (const auto& [path, value] : MathsOf(wanted.ForLayer(i))) {
      if (IsSameValue(value, theirs[path])) continue;
      const std::string place = wanted.AllOverrides().empty() ? "" : absl::StrCat(" in layer ", i);
      differences.try_emplace(
          path.substr(0, path.find('[')),
          absl::StrCat("model.llama.", path, " is ", value, place,
                       theirs[path].empty() ? "" : ", and not " + theirs[path]));
    }
  }
  return differences;
}

// The keys of `original` that say nothing about the maths.
Json KeysToKeep(Json original) {
  const Family* const family = FindFamily(original);
  // Without these nulls, transformers would treat its default ids as special tokens.
  if (family == nullptr) return {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  constexpr auto kKept = std::to_array<std::string_view>(
      {"max_position_embeddings", "output_router_logits", "router_aux_loss_coef"});
  const Json own = Json::parse(family->defaults);
  for (const auto& [key, value] : own.items()) {
    if (std::ranges::count(kKept, key) == 0) original.erase(key);
  }
  for (const char* const key :
       {"_name_or_path", "attention_bias", "auto_map", "layer_types", "mlp_bias",
        "original_max_position_embeddings", "partial_rotary_factor", "quantization_config",
        "rope_parameters", "sliding_window", "transformers_weights"}) {
    original.erase(key);
  }
  return original;
}

// Multimodal RoPE divides the frequencies among an image's axes. For text it is plain RoPE, so no
// option holds its keys.
void KeepMultimodalRope(const Json& original, Json& json) {
  for (const char* const place : {"rope_parameters", "rope_scaling"}) {
    for (const char* const key : {"mrope_section", "mrope_interleaved"}) {
      if (original.contains(place) && original[place].contains(key) &&
          json["rope_scaling"].is_object()) {
        json["rope_scaling"][key] = original[place][key];
      }
    }
  }
}

// Returns why the family cannot express the options, or nothing if it can.
std::vector<std::string> TryWriting(const Family& family, const LlamaOptions& options, Json& json) {
  constexpr size_t kUnrelated = 100;
  json["model_type"] = family.model_type;
  json["architectures"] = Json::array({family.architecture});
  absl::Status need;
  LlamaOptions scratch = options;
  const Json defaults = DefaultsOf(family);
  family.map_config({ConfigKeys::Mode::kWrite, json, defaults, "", need}, scratch);
  const absl::StatusOr<FamilyModel> read = ReadConfig(json, "");
  const absl::StatusOr<LlamaOptions> resolved =
      read.ok() ? read->options.Resolve(/*tensor_degree=*/1) : read.status();
  if (!resolved.ok()) return {kUnrelated, std::string(resolved.status().message())};
  std::vector<std::string> reasons;
  for (const auto& [field, reason] : Differences(options, *resolved)) reasons.push_back(reason);
  if (!need.ok()) reasons.emplace_back(need.message());
  return reasons;
}

}  // namespace

const Families& AllFamilies() {
  static const absl::NoDestructor<Families> all([] {
    Families families;
    for (const Families& some :
         {LlamaFamilies(), QwenFamilies(), OlmoFamilies(),
          Families{Gemma3(), Phi3(), SmolLm3(), Granite(), DeepSeekV3(), GptOss(), Gpt2()},
          QwenHybridFamilies()}) {
      std::ranges::copy(some, std::back_inserter(families));
    }
    return families;
  }());
  return *all;
}

absl::StatusOr<FamilyModel> ReadConfig(Json json, const std::string& prefix) {
  FamilyModel model{FindFamily(json)};
  absl::Status error;
  const Json defaults = model.family != nullptr ? DefaultsOf(*model.family) : Json();
  const ConfigKeys keys(ConfigKeys::Mode::kRead, json, defaults, prefix, error);
  if (model.family == nullptr) {
    std::vector<std::string> types;
    for (const Family& family : AllFamilies()) types.emplace_back(family.model_type);
    keys.Refuse("model_type", "must be " + JoinWithOr(types));
    return error;
  }
  if (std::ranges::any_of(keys["architectures"], HasOtherHead)) {
    keys.Refuse("architectures", "only a causal language model is supported");
  }
  if (keys["auto_map"].contains("AutoModelForCausalLM") && !model.family->ignores_auto_map) {
    keys.Refuse("auto_map", "a model with code of its own is not supported");
  }
  CheckQuantization(keys);
  const auto is_full = [](const Json& type) { return type == "full_attention"; };
  if (!keys.has_default("layer_types") && !std::ranges::all_of(keys["layer_types"], is_full)) {
    keys.Refuse("layer_types", "this model_type has no windows by layer");
  }
  model.options.norm_epsilon = defaults["rms_norm_eps"];
  model.family->map_config(keys, model.options);
  TESSERA_RETURN_IF_ERROR(error);
  return model;
}

absl::StatusOr<FamilyConfig> WriteConfig(const LlamaOptions& options, const Json& original,
                                         int64_t length) {
  std::vector<const Family*> families;
  if (const Family* const first = FindFamily(original)) families.push_back(first);
  for (const Family& family : AllFamilies()) families.push_back(&family);

  Json kept = KeysToKeep(original);
  if (options.learned_positions == 0) {
    Json& positions = kept["max_position_embeddings"];
    // A folder that leaves the key out has the family's default.
    if (positions.is_null() && FindFamily(original) != nullptr) {
      positions = DefaultsOf(*families[0])["max_position_embeddings"];
    }
    if (!positions.is_number_integer() || positions < length) positions = length;
  }
  const Family* nearest = nullptr;
  std::vector<std::string> fewest;
  for (const Family* const family : families) {
    Json json = kept;
    std::vector<std::string> reasons = TryWriting(*family, options, json);
    if (reasons.empty()) {
      if (family == FindFamily(original)) KeepMultimodalRope(original, json);
      return FamilyConfig{family, std::move(json)};
    }
    if (nearest != nullptr && reasons.size() >= fewest.size()) continue;
    nearest = family;
    fewest = std::move(reasons);
  }
  fewest.resize(std::min<size_t>(fewest.size(), 5));
  const std::string list = absl::StrJoin(fewest, "\n  ");
  return BadInput("No model of transformers can express this one. The nearest is ",
                  nearest->model_type, ", but here:", std::string_view("\n  "),
                  std::string_view(list),
                  "\nFor its whole tensors, save with fsdp.state_dict_type \"full\".");
}

}  // namespace tessera
