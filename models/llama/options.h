// The options of the decoder. The defaults make a Llama, and other values make the other families.
//
// The fields match the `Llama` message in configs/config.proto, which describes them. Their
// defaults are defined only here. Each struct's ForEachField names its fields, so that the trainer
// can read them from a config.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layers/attention.h"
#include "models/layers/gated_delta_net.h"
#include "models/layers/latent_attention.h"
#include "models/layers/rotary.h"
#include "models/layers/router.h"

namespace tessera {

struct MoeOptions {
  bool operator==(const MoeOptions&) const = default;

  bool has_selection_bias() const {
    return scores == RouterOptions::Scores::kSigmoid || bias_update_rate > 0;
  }

  int64_t experts = 0;
  int64_t top_k = 2;
  int64_t shared_experts = 0;
  double balance_weight = 0.01;
  std::optional<int64_t> expert_dim;
  RouterOptions::Scores scores = RouterOptions().scores;
  bool normalize_gates = RouterOptions().normalize_gates;
  double gate_scale = RouterOptions().gate_scale;
  int64_t expert_groups = RouterOptions().groups;
  int64_t top_groups = RouterOptions().top_groups;
  bool router_bias = RouterOptions().bias;
  double bias_update_rate = 0;
  std::optional<int64_t> shared_expert_dim;
  bool shared_expert_gate = false;

  void ForEachField(const auto& visit) {
    visit("experts", experts);
    visit("top_k", top_k);
    visit("shared_experts", shared_experts);
    visit("balance_weight", balance_weight);
    visit("expert_dim", expert_dim);
    visit("scores", scores);
    visit("normalize_gates", normalize_gates);
    visit("gate_scale", gate_scale);
    visit("expert_groups", expert_groups);
    visit("top_groups", top_groups);
    visit("router_bias", router_bias);
    visit("bias_update_rate", bias_update_rate);
    visit("shared_expert_dim", shared_expert_dim);
    visit("shared_expert_gate", shared_expert_gate);
  }
};

// What mixes the tokens in a block.
enum class Mixer : uint8_t { kAttention, kGatedDeltaNet };

struct DeltaNetOptions {
  bool operator==(const DeltaNetOptions&) const = default;

  std::optional<int64_t> key_heads;
  std::optional<int64_t> value_heads;
  std::optional<int64_t> key_dim;
  std::optional<int64_t> value_dim;
  int64_t conv_size = DeltaNetSizes().conv_size;

  void ForEachField(const auto& visit) {
    visit("key_heads", key_heads);
    visit("value_heads", value_heads);
    visit("key_dim", key_dim);
    visit("value_dim", value_dim);
    visit("conv_size", conv_size);
  }
};

// Settings that some layers have in place of the model's.
struct LayerOverride {
  bool Selects(int64_t layer) const;

  std::vector<int64_t> indices;
  std::optional<int64_t> first;
  std::optional<int64_t> every;
  std::optional<int64_t> all_but_every;

  std::optional<int64_t> sliding_window;
  std::optional<int64_t> rope_dim;
  std::optional<double> rope_theta;
  std::optional<RopeScaling> rope_scaling;
  bool dense = false;
  std::optional<Mixer> mixer;

  void ForEachField(const auto& visit) {
    visit("indices", indices);
    visit("first", first);
    visit("every", every);
    visit("all_but_every", all_but_every);
    visit("sliding_window", sliding_window);
    visit("rope_dim", rope_dim);
    visit("rope_theta", rope_theta);
    visit("rope_scaling", rope_scaling);
    visit("dense", dense);
    visit("mixer", mixer);
  }
};

enum class NormKind : uint8_t { kRms, kZeroCenteredRms, kLayer };
enum class NormPlacement : uint8_t { kBefore, kAfter, kBoth };

enum class DepthInit : uint8_t { kUnscaled, kByDepth, kByLayer };

struct LlamaOptions {
  int64_t vocab_size = 256;
  int64_t dim = 128;
  int64_t layers = 4;
  int64_t heads = 4;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_dim;
  std::optional<int64_t> ffn_dim;
  double norm_epsilon = 1e-5;
  double rope_theta = 10000;
  bool tie_embeddings = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double dropout = 0;
  double init_std = 0.02;
  DepthInit depth_init = DepthInit::kUnscaled;
  RopeScaling rope_scaling;
  bool qkv_bias = false;
  int64_t sliding_window = 0;
  int64_t pad_token_id = -1;
  MoeOptions moe;
  NormKind norm = NormKind::kRms;
  NormPlacement norm_placement = NormPlacement::kBefore;
  QkNorm qk_norm = QkNorm::kNone;
  double clip_qkv = 0;
  bool attention_sinks = false;
  LatentOptions latent_attention;
  std::optional<int64_t> rope_dim;
  int64_t learned_positions = 0;
  Activation activation = Activation::kSilu;
  bool gated_mlp = true;
  double embedding_scale = 1;
  std::optional<double> attention_scale;
  double residual_scale = 1;
  double logit_scale = 1;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  std::vector<LayerOverride> layer_overrides;
  std::vector<LayerOverride> layer_pattern;
  Mixer mixer = Mixer::kAttention;
  DeltaNetOptions delta_net;
  bool attention_output_gate = false;

  void ForEachField(const auto& visit) {
    visit("vocab_size", vocab_size);
    visit("dim", dim);
    visit("layers", layers);
    visit("heads", heads);
    visit("kv_heads", kv_heads);
    visit("head_dim", head_dim);
    visit("ffn_dim", ffn_dim);
    visit("norm_epsilon", norm_epsilon);
    visit("rope_theta", rope_theta);
    visit("tie_embeddings", tie_embeddings);
    visit("attention_bias", attention_bias);
    visit("mlp_bias", mlp_bias);
    visit("dropout", dropout);
    visit("init_std", init_std);
    visit("depth_init", depth_init);
    visit("rope_scaling", rope_scaling);
    visit("qkv_bias", qkv_bias);
    visit("sliding_window", sliding_window);
    visit("pad_token_id", pad_token_id);
    visit("moe", moe);
    visit("norm", norm);
    visit("norm_placement", norm_placement);
    visit("qk_norm", qk_norm);
    visit("clip_qkv", clip_qkv);
    visit("attention_sinks", attention_sinks);
    visit("latent_attention", latent_attention);
    visit("rope_dim", rope_dim);
    visit("learned_positions", learned_positions);
    visit("activation", activation);
    visit("gated_mlp", gated_mlp);
    visit("embedding_scale", embedding_scale);
    visit("attention_scale", attention_scale);
    visit("residual_scale", residual_scale);
    visit("logit_scale", logit_scale);
    visit("embedding_dropout", embedding_dropout);
    visit("attention_dropout", attention_dropout);
    visit("layer_overrides", layer_overrides);
    visit("layer_pattern", layer_pattern);
    visit("mixer", mixer);
    visit("delta_net", delta_net);
    visit("attention_output_gate", attention_output_gate);
  }

  // Returns a copy with every optional size set, or an error that names the field and the fix.
  absl::StatusOr<LlamaOptions> Resolve(int tensor_degree, int context_degree = 1) const;

  // Returns the options of one layer: these with the layer's overrides applied, and none left. A
  // layer without attention has no window and no RoPE.
  LlamaOptions ForLayer(int64_t layer) const;

  // `layer_pattern`, and then `layer_overrides`.
  std::vector<LayerOverride> AllOverrides() const;

  bool is_latent() const { return latent_attention.kv_rank > 0; }
  bool attends() const { return mixer == Mixer::kAttention; }

  // Whether the model or any override names that mixer. Only then does Resolve set its sizes, which
  // `delta_net_sizes` needs.
  bool has_delta_net() const;
  DeltaNetSizes delta_net_sizes() const;
};

}  // namespace tessera
