// OLMo 2, OLMo 3 and OLMoE, which have a QK-norm over the whole projection.
#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapOlmoAttention(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  keys.Map("attention_bias", options.attention_bias);
  options.qk_norm = QkNorm::kWhole;
}

void MapOlmo2(const ConfigKeys& keys, LlamaOptions& options) {
  MapOlmoAttention(keys, options);
  MapRope(keys, options);
  options.norm_placement = NormPlacement::kAfter;
}

// Three layers of four have a window, and only the fourth has any RoPE scaling.
void MapOlmo3(const ConfigKeys& keys, LlamaOptions& options) {
  MapOlmoAttention(keys, options);
  const LayerSet sliding = MapWindows(keys, options, [](int64_t layer) { return layer % 4 != 3; });
  MapRopeByLayerType(keys, options, sliding, /*local_theta_key=*/nullptr, 5e5);
  options.norm_placement = NormPlacement::kAfter;
}

void MapOlmoe(const ConfigKeys& keys, LlamaOptions& options) {
  if (options.moe.expert_dim) options.ffn_dim = options.moe.expert_dim;
  MapOlmoAttention(keys, options);
  MapRope(keys, options);
  MapExperts(keys, options, "num_experts", "num_local_experts");
  keys.Map("norm_topk_prob", options.moe.normalize_gates);
  keys.MapNullAsZero("clip_qkv", options.clip_qkv);
  keys.Need(options.dim % options.heads == 0 && HeadDim(options) == options.dim / options.heads,
            "model.llama.head_dim is not dim / heads");
}

}  // namespace

Families OlmoFamilies() {
  return {{"olmo2", "Olmo2ForCausalLM",
           R"({"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1})", MapOlmo2},
          {"olmo3", "Olmo3ForCausalLM",
           R"({"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1, "rope_theta": 5e5,
               "sliding_window": 4096, "layer_types": null})",
           MapOlmo3},
          {"olmoe", "OlmoeForCausalLM",
           R"({"vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
               "num_hidden_layers": 16, "num_attention_heads": 16, "rms_norm_eps": 1e-5,
               "pad_token_id": 1, "max_position_embeddings": 4096, "clip_qkv": null,
               "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": false,
               "output_router_logits": false, "router_aux_loss_coef": 0.01})",
           MapOlmoe,
           [](const LlamaOptions& options) { return Conversions{ExpertsUnderMlp(options)}; }}};
}

}  // namespace tessera
