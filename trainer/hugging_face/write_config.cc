#include "trainer/hugging_face/write_config.h"

#include <algorithm>
#include <utility>

#include "parallel/status.h"
#include "trainer/base/format.h"
#include "trainer/hugging_face/read_config.h"

namespace tessera {
namespace {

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

absl::StatusOr<Json> WriteLlamaConfig(const LlamaOptions& llama, Json original,
                                      at::ScalarType dtype, int64_t length) {
  // Without these, transformers would take the ids 1 and 2 for special.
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
