// Llama, Mistral and Mixtral, whose tensors have the decoder's own names.
#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapLlama(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.Map("attention_bias", options.attention_bias);
  keys.Map("mlp_bias", options.mlp_bias);
  keys.Need(options.dim % options.heads == 0, "model.llama.heads does not divide model.llama.dim");
}

void MapMistral(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.MapNullAsZero("sliding_window", options.sliding_window);
  keys.Expect("layer_types", nullptr);  // With it, transformers would load a Ministral.
}

// Having no default for "output_router_logits", a Mixtral always has the balancing loss.
void MapMixtral(const ConfigKeys& keys, LlamaOptions& options) {
  if (options.moe.expert_dim) options.ffn_dim = options.moe.expert_dim;
  MapMistral(keys, options);
  MapExperts(keys, options, "num_local_experts", "num_experts");
  keys.Expect("router_jitter_noise", 0);
}

// transformers 5 has the experts under other names in memory, and some folders store those.
Conversions MixtralTensors(const LlamaOptions& options) {
  return {{.to_ours = ExpertsUnderMlp(options).to_ours}};
}

}  // namespace

Families LlamaFamilies() {
  return {{"llama", "LlamaForCausalLM", "{}", MapLlama},
          {"mistral", "MistralForCausalLM",
           R"({"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096,
               "max_position_embeddings": 131072})",
           MapMistral},
          {"mixtral", "MixtralForCausalLM",
           R"({"intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
               "rope_theta": 1e6, "max_position_embeddings": 131072, "num_local_experts": 8,
               "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001})",
           MapMixtral, MixtralTensors}};
}

}  // namespace tessera
