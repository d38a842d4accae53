// DeepSeek-V3: latent attention, dense first layers, shared experts, and a sigmoid router with
// groups and a selection bias.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

// "mscale_all_dim" sharpens all of a head's logits, and not only those of the rotated features.
void MapDeepSeekRope(const ConfigKeys& keys, LlamaOptions& options) {
  const ConfigKeys rope = MapRope(keys, options);
  const RopeScaling& scaling = options.rope_scaling;
  const double stretch = 0.1 * std::log(std::max(scaling.factor, 1.0));
  const double root = std::sqrt(HeadDim(options));
  if (keys.reads()) {
    const double sharpening = rope.Find<double>("mscale_all_dim").value_or(0) * stretch + 1;
    if (sharpening != 1) options.attention_scale = sharpening * sharpening / root;
  } else if (options.attention_scale && scaling.kind == RopeScaling::Kind::kYarn && stretch > 0) {
    const double all =
        std::round((std::sqrt(*options.attention_scale * root) - 1) / stretch * 1e13) / 1e13;
    Json json = keys["rope_scaling"];
    json["mscale_all_dim"] = all;
    json["attention_factor"] = scaling.Magnitude();
    if (scaling.Magnitude() == 1) json["mscale"] = all;  // vLLM reads only this spelling.
    keys.Set("rope_scaling", json);
  }
}

void MapDeepSeekAttention(const ConfigKeys& keys, LlamaOptions& options, int64_t head_dim) {
  LatentOptions& latent = options.latent_attention;
  keys.Map("kv_lora_rank", latent.kv_rank);
  keys.Need(options.is_latent(), "model.llama.latent_attention.kv_rank is 0");
  if (keys.reads() && !options.is_latent()) keys.Refuse("kv_lora_rank", "must be 1 or more");
  keys.MapNullAsZero("q_lora_rank", latent.q_rank);
  keys.Map("v_head_dim", latent.value_dim);
  keys.Map("rope_interleave", latent.interleaved_rope);
  keys.Map("attention_bias", options.attention_bias);
  int64_t rope_dim = options.rope_dim.value_or(0);
  int64_t plain_dim = head_dim - rope_dim;
  keys.Map("qk_rope_head_dim", rope_dim);
  keys.Map("qk_nope_head_dim", plain_dim);
  keys.Set("head_dim", rope_dim);  // transformers sizes its RoPE by this key.
  keys.Set("qk_head_dim", head_dim);
  keys.Need(rope_dim > 0, "model.llama.rope_dim is 0");
  options.rope_dim = rope_dim;
  options.head_dim = plain_dim + rope_dim;
  MapDeepSeekRope(keys, options);
}

void MapDeepSeekV3(const ConfigKeys& keys, LlamaOptions& options) {
  const int64_t head_dim = HeadDim(options);
  MapLlamaKeys(keys, options);
  MapDeepSeekAttention(keys, options, head_dim);
  keys.Set("num_nextn_predict_layers", 0);

  const LayerSet sparse =
      LayersWhere(options, [](const LlamaOptions& layer) { return layer.moe.experts > 0; });
  int64_t dense_layers = std::ranges::find(sparse, true) - sparse.begin();
  keys.Map("first_k_dense_replace", dense_layers);
  if (dense_layers >= options.layers) return;
  if (dense_layers > 0) options.layer_pattern.push_back({.first = dense_layers, .dense = true});
  MoeOptions& moe = options.moe;
  MapExperts(keys, options, "n_routed_experts", "num_local_experts");
  keys.Map("moe_intermediate_size", moe.expert_dim);
  keys.Map("n_shared_experts", moe.shared_experts);
  keys.Map("n_group", moe.expert_groups);
  keys.Map("topk_group", moe.top_groups);
  keys.Map("norm_topk_prob", moe.normalize_gates);
  keys.Map("routed_scaling_factor", moe.gate_scale);
  moe.scores = RouterOptions::Scores::kSigmoid;
  keys.Expect("scoring_func", "sigmoid");
  keys.Need(moe.experts >= 2 * moe.expert_groups, "a group has fewer than 2 of moe.experts");
}

Conversions DeepSeekTensors(const LlamaOptions& options) {
  // Without shared experts, transformers still has their weights, with no elements.
  const auto drop_empty = [](TensorMap& tensors) {
    std::erase_if(tensors, [](const auto& x) { return std::ranges::count(x.second.shape, 0) > 0; });
  };
  const auto complete = [dim = options.dim](TensorMap& tensors) {
    for (const std::string& mlp : StemsOf(tensors, ".gate.e_score_correction_bias")) {
      tensors[mlp + ".gate.e_score_correction_bias"].keeps_dtype = true;
      tensors.insert({{mlp + ".shared_experts.gate_proj.weight", {.shape = {0, dim}}},
                      {mlp + ".shared_experts.up_proj.weight", {.shape = {0, dim}}},
                      {mlp + ".shared_experts.down_proj.weight", {.shape = {dim, 0}}}});
    }
  };
  // The layer after the last predicts a second token. transformers does not load it either.
  return {Dropping({absl::StrCat("model.layers.", options.layers, ".*")}),
          {drop_empty, complete},
          ExpertsUnderMlp(options)};
}

}  // namespace

Family DeepSeekV3() {
  return {"deepseek_v3",
          "DeepseekV3ForCausalLM",
          R"({"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
              "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128,
              "max_position_embeddings": 4096, "kv_lora_rank": 512, "q_lora_rank": 1536,
              "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
              "rope_interleave": true, "first_k_dense_replace": 3, "n_routed_experts": 256,
              "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1,
              "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
              "num_mtp_layers": 1})",
          MapDeepSeekV3,
          DeepSeekTensors,
          /*ignores_auto_map=*/true};
}

}  // namespace tessera
