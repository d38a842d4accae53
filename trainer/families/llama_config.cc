#include "trainer/families/llama_config.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/format.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Reads the keys of one object, and keeps the first error. A null counts as absent.
class Keys {
 public:
  Keys(const Json& json, std::string prefix, absl::Status& error)
      : json_(json), prefix_(std::move(prefix)), error_(error) {}

  const Json& operator[](const char* key) const {
    static const auto* const null = new Json;
    return json_.contains(key) ? json_[key] : *null;
  }

  template <typename T>
  std::optional<T> Find(const char* key) const {
    const Json& value = (*this)[key];
    if (value.is_null()) return std::nullopt;
    if constexpr (std::is_same_v<T, bool>) {
      if (value.is_boolean()) return value.get<T>();
      Refuse(key, "must be true or false");
    } else if constexpr (std::is_same_v<T, double>) {
      if (value.is_number()) return value.get<T>();
      Refuse(key, "must be a number");
    } else {
      const double number = value.is_number() ? value.get<double>() : 0.5;
      if (number == std::trunc(number) && std::abs(number) < 0x1p53) return static_cast<T>(number);
      Refuse(key, "must be a whole number below 2^53");
    }
    return std::nullopt;
  }

  template <typename T>
  T Require(const char* key) const {
    if ((*this)[key].is_null()) error_.Update(BadInput(prefix_, key, " is missing."));
    return Find<T>(key).value_or(T());
  }

  // Refuses any value but `only`, the one that Tessera implements. An absent key is accepted.
  void Expect(const char* key, const Json& only) const {
    if ((*this)[key].is_null() || (*this)[key] == only) return;
    Refuse(key, only.is_null() ? "that is not supported" : "only " + only.dump() + " is supported");
  }

  void Refuse(const char* key, std::string_view why) const {
    error_.Update(
        BadInput(prefix_, key, " is ", (*this)[key].dump().substr(0, 200), ", but ", why, "."));
  }

  Keys Inside(const char* key) const {
    if (!(*this)[key].is_null() && !(*this)[key].is_object()) Refuse(key, "must be an object");
    return {(*this)[key], absl::StrCat(prefix_, key, "."), error_};
  }

  bool has(const char* key) const { return json_.contains(key); }

 private:
  const Json& json_;
  std::string prefix_;
  absl::Status& error_;
};

// Older files have rope_theta and rope_scaling, and newer ones rope_parameters.
void ReadRope(const Keys& keys, config::Llama& llama) {
  const char* const name = keys["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  const Keys rope = keys.Inside(name);
  llama.set_rope_theta(rope.Find<double>("rope_theta")
                           .value_or(keys.Find<double>("rope_theta").value_or(llama.rope_theta())));
  rope.Expect("partial_rotary_factor", 1);
  rope.Expect("full_attention", nullptr);  // Settings for each kind of layer.
  rope.Expect("sliding_attention", nullptr);
  const char* const kind_key = rope.has("rope_type") ? "rope_type" : "type";
  const Json& kind = rope[kind_key];
  if (kind.is_null() || kind == "default") return;
  if (kind != "linear" && kind != "llama3") {
    rope.Refuse(kind_key, R"(only "default", "linear" and "llama3" are supported)");
  }
  config::RopeScaling& scaling = *llama.mutable_rope_scaling();
  scaling.set_kind(kind == "linear" ? config::RopeScaling::LINEAR : config::RopeScaling::LLAMA3);
  scaling.set_factor(rope.Require<double>("factor"));
  if (kind == "linear") return;
  scaling.set_low_freq_factor(rope.Require<double>("low_freq_factor"));
  scaling.set_high_freq_factor(rope.Require<double>("high_freq_factor"));
  const char* const original = "original_max_position_embeddings";
  scaling.set_original_length((keys[original].is_null() ? rope : keys).Require<int64_t>(original));
}

void RefuseOtherMaths(const Keys& keys, const std::string& architecture) {
  if (keys["hidden_act"] != "swish") keys.Expect("hidden_act", "silu");
  keys.Expect("architectures", Json::array({architecture}));
  keys.Expect("attention_dropout", 0);
  keys.Expect("partial_rotary_factor", 1);
  keys.Expect("rope_interleaved", false);
  keys.Expect("is_causal", true);
  keys.Expect("quantization_config", nullptr);
  keys.Expect("dual_chunk_attention_config", nullptr);
  if (keys["auto_map"].contains("AutoModelForCausalLM")) {
    keys.Refuse("auto_map", "a model with code of its own is not supported");
  }
  const auto is_full = [](const Json& type) { return type == "full_attention"; };
  if (!std::ranges::all_of(keys["layer_types"], is_full) ||
      ((architecture == "MistralForCausalLM" || architecture == "MixtralForCausalLM") &&
       !keys["layer_types"].is_null())) {
    keys.Refuse("layer_types", "layers with windows of their own are not supported");
  }
}

// Reads the keys that differ among Llama, Mistral, Mixtral and Qwen2, with transformers' defaults.
void ReadFamily(const Keys& keys, config::Llama& llama) {
  const Json& type = keys["model_type"];
  llama.set_norm_epsilon(1e-6);
  llama.set_rope_theta(1e4);
  if (type == "llama") {
    RefuseOtherMaths(keys, "LlamaForCausalLM");
    llama.set_attention_bias(keys.Find<bool>("attention_bias").value_or(false));
    llama.set_mlp_bias(keys.Find<bool>("mlp_bias").value_or(false));
  } else if (type == "mistral") {
    RefuseOtherMaths(keys, "MistralForCausalLM");
    llama.set_kv_heads(8);
    llama.set_sliding_window(
        keys.has("sliding_window") ? keys.Find<int64_t>("sliding_window").value_or(0) : 4096);
  } else if (type == "mixtral") {
    RefuseOtherMaths(keys, "MixtralForCausalLM");
    keys.Expect("router_jitter_noise", 0);
    llama.set_kv_heads(8);
    llama.set_norm_epsilon(1e-5);
    llama.set_rope_theta(1e6);
    llama.set_sliding_window(keys.Find<int64_t>("sliding_window").value_or(0));
    config::Moe& moe = *llama.mutable_moe();
    moe.set_experts(keys.Find<int64_t>("num_local_experts")
                        .value_or(keys.Find<int64_t>("num_experts").value_or(8)));
    moe.set_top_k(keys.Find<int64_t>("num_experts_per_tok").value_or(2));
    // For an even load, transformers' balancing loss is top_k, and Tessera's is 1.
    moe.set_balance_weight(keys.Find<double>("router_aux_loss_coef").value_or(0.001) *
                           static_cast<double>(moe.top_k()));
  } else if (type == "qwen2") {
    RefuseOtherMaths(keys, "Qwen2ForCausalLM");
    keys.Expect("use_sliding_window", false);
    llama.set_kv_heads(32);
    llama.set_qkv_bias(true);
  } else {
    keys.Refuse("model_type", R"(only "llama", "mistral", "mixtral" and "qwen2" are supported)");
  }
}

Json ScalingJson(const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::kNone) return nullptr;
  if (scaling.kind == RopeScaling::Kind::kLinear) {
    return {{"rope_type", "linear"}, {"factor", scaling.factor}};
  }
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_freq_factor},
          {"high_freq_factor", scaling.high_freq_factor},
          {"original_max_position_embeddings", scaling.original_length}};
}

absl::StatusOr<Json> FamilyJson(const LlamaOptions& llama, bool was_mistral) {
  const auto family = [](const char* type, const char* architecture, Json keys) {
    keys.update({{"model_type", type}, {"architectures", Json::array({architecture})}});
    return keys;
  };
  const bool only_qkv = llama.qkv_bias && !llama.attention_bias;
  const bool has_bias = llama.qkv_bias || llama.attention_bias || llama.mlp_bias;
  const Json window = llama.sliding_window > 0 ? Json(llama.sliding_window) : Json();
  if (llama.moe.experts > 0) {
    if (has_bias || llama.moe.shared_experts > 0) {
      return BadInput("A model with experts is exported as a Mixtral, which has no ",
                      has_bias ? "biases" : "moe.shared_experts",
                      ". For whole tensors of this one, save with fsdp.state_dict_type \"full\".");
    }
    return family("mixtral", "MixtralForCausalLM",
                  {{"sliding_window", window},
                   {"num_local_experts", llama.moe.experts},
                   {"num_experts_per_tok", llama.moe.top_k},
                   {"router_aux_loss_coef",
                    llama.moe.balance_weight / static_cast<double>(llama.moe.top_k)}});
  }
  if (llama.sliding_window > 0 && has_bias) {
    return BadInput("No model of transformers has both llama.sliding_window and biases.");
  }
  if (only_qkv && llama.mlp_bias) {
    return BadInput("No model of transformers has llama.qkv_bias with llama.mlp_bias.");
  }
  if (only_qkv) return family("qwen2", "Qwen2ForCausalLM", {{"use_sliding_window", false}});
  // LlamaConfig insists that the heads divide the width, and MistralConfig does not.
  const bool heads_divide = llama.dim % llama.heads == 0;
  if (llama.sliding_window > 0 || (!has_bias && (was_mistral || !heads_divide))) {
    return family("mistral", "MistralForCausalLM", {{"sliding_window", window}});
  }
  if (!heads_divide) {
    return BadInput("With biases, transformers needs llama.heads to divide llama.dim.");
  }
  return family("llama", "LlamaForCausalLM",
                {{"attention_bias", llama.attention_bias}, {"mlp_bias", llama.mlp_bias}});
}

}  // namespace

absl::StatusOr<config::Llama> ReadLlamaConfig(const Json& json, const std::string& file) {
  absl::Status error;
  const Keys keys(json, file + ": ", error);
  config::Llama llama;
  ReadFamily(keys, llama);
  llama.set_vocab_size(keys.Require<int64_t>("vocab_size"));
  llama.set_dim(keys.Require<int64_t>("hidden_size"));
  llama.set_layers(keys.Require<int64_t>("num_hidden_layers"));
  llama.set_heads(keys.Require<int64_t>("num_attention_heads"));
  llama.set_ffn_dim(keys.Require<int64_t>("intermediate_size"));
  if (keys.has("num_key_value_heads")) {
    llama.set_kv_heads(keys.Find<int64_t>("num_key_value_heads").value_or(llama.heads()));
  }
  if (const auto head_dim = keys.Find<int64_t>("head_dim")) llama.set_head_dim(*head_dim);
  llama.set_norm_epsilon(keys.Find<double>("rms_norm_eps").value_or(llama.norm_epsilon()));
  llama.set_init_std(keys.Find<double>("initializer_range").value_or(0.02));
  llama.set_tie_embeddings(keys.Find<bool>("tie_word_embeddings").value_or(false));
  if (const auto pad = keys.Find<int64_t>("pad_token_id")) {
    // A negative id counts from the end, as in Python.
    llama.set_pad_token_id(*pad < 0 ? *pad + llama.vocab_size() : *pad);
  }
  ReadRope(keys, llama);
  TESSERA_RETURN_IF_ERROR(error);
  return llama;
}

absl::StatusOr<Json> WriteLlamaConfig(const LlamaOptions& llama, Json original,
                                      at::ScalarType dtype, int64_t length) {
  // Without these nulls, transformers would treat the ids 1 and 2 as special tokens.
  Json json = {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  if (ReadLlamaConfig(original, "").ok()) json = std::move(original);
  TESSERA_ASSIGN_OR_RETURN(const Json family, FamilyJson(llama, json["model_type"] == "mistral"));
  for (const char* const key : {"_name_or_path", "attention_bias", "layer_types", "mlp_bias",
                                "num_experts", "original_max_position_embeddings",
                                "rope_parameters", "sliding_window", "transformers_weights"}) {
    json.erase(key);
  }
  json.update(family);
  // transformers 4 and 5 both read this spelling of the RoPE settings, and each has its own name
  // for the dtype.
  json.update({{"vocab_size", llama.vocab_size},
               {"hidden_size", llama.dim},
               {"num_hidden_layers", llama.layers},
               {"num_attention_heads", llama.heads},
               {"num_key_value_heads", llama.kv_heads.value()},
               {"head_dim", llama.head_dim.value()},
               {"intermediate_size", llama.ffn_dim.value()},
               {"hidden_act", "silu"},
               {"rms_norm_eps", llama.norm_epsilon},
               {"rope_theta", llama.rope_theta},
               {"rope_scaling", ScalingJson(llama.rope_scaling)},
               {"tie_word_embeddings", llama.tie_embeddings},
               {"initializer_range", llama.init_std},
               {"pad_token_id", llama.pad_token_id >= 0 ? Json(llama.pad_token_id) : Json()},
               {"dtype", FormatDtype(dtype)},
               {"torch_dtype", FormatDtype(dtype)}});
  if (llama.rope_scaling.kind == RopeScaling::Kind::kLlama3) {
    length = std::max(length, llama.rope_scaling.original_length + 1);  // Or transformers warns.
  }
  Json& positions = json["max_position_embeddings"];
  if (!positions.is_number_integer() || positions < length) positions = length;
  return json;
}

}  // namespace tessera
