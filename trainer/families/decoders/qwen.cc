// Qwen2, which has biases on Q, K and V, and Qwen3, which has a QK-norm of each head instead.
#include "trainer/families/decoders/qwen.h"

#include <algorithm>

namespace tessera {
namespace {

// By default, the layers from "max_window_layers" on have the window, if it is in use.
void MapQwenWindows(const ConfigKeys& keys, LlamaOptions& options) {
  bool is_used = false;
  int64_t first = 0;
  if (keys.reads()) {
    keys.Map("use_sliding_window", is_used);
    if (is_used) keys.Map("max_window_layers", first);
  }
  const bool has_window = is_used && !keys["sliding_window"].is_null();
  const LayerSet sliding =
      MapWindows(keys, options, [&](int64_t layer) { return has_window && layer >= first; });
  const bool slides = std::ranges::count(sliding, true) > 0;
  keys.Set("use_sliding_window", slides);
  if (keys.reads() && slides && !is_used) keys.Refuse("layer_types", "use_sliding_window is false");
}

void MapQwen2(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  MapQwenWindows(keys, options);
  options.qkv_bias = true;
}

void MapQwen3(const ConfigKeys& keys, LlamaOptions& options) {
  MapQwen3Attention(keys, options);
  MapQwenWindows(keys, options);
}

void MapQwen3Moe(const ConfigKeys& keys, LlamaOptions& options) {
  MapQwen3Attention(keys, options);
  bool has_window = options.sliding_window > 0;
  keys.Map("use_sliding_window", has_window);
  if (has_window) keys.MapNullAsZero("sliding_window", options.sliding_window);
  MapExperts(keys, options, "num_experts", "num_local_experts");
  keys.Map("moe_intermediate_size", options.moe.expert_dim);
  keys.Map("norm_topk_prob", options.moe.normalize_gates);
  MapQwenDenseLayers(keys, options);
}

}  // namespace

void MapQwen3Attention(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.Map("attention_bias", options.attention_bias);
  options.qk_norm = QkNorm::kPerHead;
}

void MapQwenDenseLayers(const ConfigKeys& keys, LlamaOptions& options) {
  LayerSet dense =
      LayersWhere(options, [](const LlamaOptions& layer) { return layer.moe.experts == 0; });
  std::vector<int64_t> listed;
  for (int64_t i = 0; i < options.layers && !keys.reads(); ++i) {
    if (dense[i]) listed.push_back(i);
  }
  int64_t step = 1;
  keys.Map("mlp_only_layers", listed);
  MapCount(keys, "decoder_sparse_step", step);
  for (int64_t i = 0; i < options.layers; ++i) dense[i] = (i + 1) % step != 0;
  for (const int64_t i : listed) {
    if (i >= 0 && i < options.layers) dense[i] = true;
  }
  OverrideLayers(dense, {.dense = true}, options);
}

Families QwenFamilies() {
  return {{"qwen2", "Qwen2ForCausalLM",
           R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
               "max_position_embeddings": 32768, "use_sliding_window": false,
               "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})",
           MapQwen2},
          {"qwen3", "Qwen3ForCausalLM",
           R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
               "head_dim": 128, "max_position_embeddings": 32768, "use_sliding_window": false,
               "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})",
           MapQwen3},
          {"qwen3_moe", "Qwen3MoeForCausalLM",
           R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
               "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
               "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128,
               "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
               "decoder_sparse_step": 1, "mlp_only_layers": [], "output_router_logits": false,
               "router_aux_loss_coef": 0.001})",
           MapQwen3Moe,
           [](const LlamaOptions& options) { return Conversions{ExpertsUnderMlp(options)}; }}};
}

}  // namespace tessera
