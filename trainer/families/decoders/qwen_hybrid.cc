// Qwen3-Next and Qwen3.5: a Gated DeltaNet in three layers of four, and in the fourth, attention
// with an output gate. Their norms are zero-centered, and their shared expert has a gate.
#include <algorithm>

#include "trainer/families/decoders/qwen.h"

namespace tessera {
namespace {

// Returns the layers that have a Gated DeltaNet.
LayerSet MapMixers(const ConfigKeys& keys, LlamaOptions& options) {
  constexpr const char* kLinear = "linear_attention";
  constexpr const char* kFull = "full_attention";
  if (!keys.reads()) {
    Json types = Json::array();
    LayerSet linear = LayersWhere(options, [&](const LlamaOptions& layer) {
      types.push_back(layer.attends() ? kFull : kLinear);
      return !layer.attends();
    });
    keys.Set("layer_types", types);
    return linear;
  }
  const Json& types = keys["layer_types"];
  const auto is_known = [](const Json& type) { return type == kLinear || type == kFull; };
  const bool is_listed = types.is_array() && std::ssize(types) == options.layers &&
                         std::ranges::all_of(types, is_known);
  if (!types.is_null() && !is_listed) {
    keys.Refuse("layer_types",
                R"(must have "full_attention" or "linear_attention" for each layer)");
  }
  int64_t period = 1;
  if (!is_listed) MapCount(keys, "full_attention_interval", period);
  LayerSet linear(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    linear[i] = is_listed ? types[i] == kLinear : (i + 1) % period != 0;
  }
  OverrideLayers(linear, {.mixer = Mixer::kGatedDeltaNet}, options);
  return linear;
}

void MapQwen35(const ConfigKeys& keys, LlamaOptions& options) {
  MapQwen3Attention(keys, options);
  options.norm = NormKind::kZeroCenteredRms;
  options.attention_output_gate = true;
  if (std::ranges::count(MapMixers(keys, options), true) == 0) return;

  DeltaNetOptions& delta_net = options.delta_net;
  for (const auto& [key, size] : {std::pair{"linear_num_key_heads", &delta_net.key_heads},
                                  {"linear_num_value_heads", &delta_net.value_heads},
                                  {"linear_key_head_dim", &delta_net.key_dim},
                                  {"linear_value_head_dim", &delta_net.value_dim}}) {
    *size = size->value_or(1);
    MapCount(keys, key, **size);
  }
  MapCount(keys, "linear_conv_kernel_dim", delta_net.conv_size);
  // In transformers, the convolution takes the feed-forward network's activation.
  if (keys.reads() && options.activation != Activation::kSilu) {
    keys.Refuse("hidden_act", "only SiLU is supported with linear attention");
  }
}

void MapQwen35Moe(const ConfigKeys& keys, LlamaOptions& options) {
  MapQwen35(keys, options);
  MoeOptions& moe = options.moe;
  MapExperts(keys, options, "num_experts", "num_local_experts");
  keys.Map("moe_intermediate_size", moe.expert_dim);
  moe.shared_expert_dim = moe.shared_expert_dim.value_or(1);
  keys.Map("shared_expert_intermediate_size", *moe.shared_expert_dim);
  moe.shared_experts = 1;
  moe.shared_expert_gate = true;
}

void MapQwen3Next(const ConfigKeys& keys, LlamaOptions& options) {
  if (keys.reads() && keys["num_experts"] == 0) return MapQwen35(keys, options);
  MapQwen35Moe(keys, options);
  keys.Map("norm_topk_prob", options.moe.normalize_gates);
  MapQwenDenseLayers(keys, options);
}

// `kIsNext` is for Qwen3-Next, which fuses more projections, and orders their rows by key head.
template <bool kIsNext>
Conversions HybridTensors(const LlamaOptions& options) {
  // transformers loads neither the layer that predicts a second token nor, here, a vision tower.
  Conversions steps = {
      Dropping({"mtp.*", "model.visual.*"}),
      {Renaming({{"model.language_model.*", "model.*"}}).to_ours},
      Renaming({{"*.mlp.shared_expert.*", "*.mlp.shared_experts.*"},
                {"*.mlp.shared_expert_gate.*", "*.block_sparse_moe.shared_expert_gate.*"}}),
      ExpertsUnderMlp(options)};
  if (!options.has_delta_net()) return steps;
  const DeltaNetSizes sizes = options.delta_net_sizes();
  const int64_t keys = sizes.key_heads * sizes.key_dim;
  const int64_t values = sizes.value_heads * sizes.value_dim;
  steps.push_back(Splitting(
      ".conv1d.weight",
      {{".conv1d_q.weight", keys}, {".conv1d_k.weight", keys}, {".conv1d_v.weight", values}}));
  std::vector<std::pair<std::string, int64_t>> parts = {
      {".in_proj_q.weight", keys}, {".in_proj_k.weight", keys}, {".in_proj_v.weight", values}};
  if (!kIsNext) {
    steps.push_back(Splitting(".in_proj_qkv.weight", parts));
    return steps;
  }
  parts.emplace_back(".in_proj_z.weight", values);
  steps.push_back(Splitting(".in_proj_qkvz.weight", parts, sizes.key_heads));
  steps.push_back(Splitting(
      ".in_proj_ba.weight",
      {{".in_proj_b.weight", sizes.value_heads}, {".in_proj_a.weight", sizes.value_heads}},
      sizes.key_heads));
  return steps;
}

}  // namespace

Families QwenHybridFamilies() {
  return {{"qwen3_5_text", "Qwen3_5ForCausalLM",
           R"({"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
               "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
               "partial_rotary_factor": 0.25, "rope_parameters": null, "layer_types": null,
               "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
               "linear_key_head_dim": 128, "linear_value_head_dim": 128,
               "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
           MapQwen35, HybridTensors<false>},
          {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM",
           R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
               "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
               "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
               "rope_parameters": null, "layer_types": null, "full_attention_interval": 4,
               "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
               "linear_value_head_dim": 128, "linear_num_key_heads": 16,
               "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
               "output_router_logits": false, "router_aux_loss_coef": 0.001})",
           MapQwen35Moe, HybridTensors<false>},
          {"qwen3_next", "Qwen3NextForCausalLM",
           R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
               "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
               "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
               "rope_parameters": null, "layer_types": null, "full_attention_interval": 4,
               "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
               "linear_value_head_dim": 128, "linear_num_key_heads": 16,
               "linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
               "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": [],
               "output_router_logits": false, "router_aux_loss_coef": 0.001})",
           MapQwen3Next, HybridTensors<true>}};
}

}  // namespace tessera
