// The options that make each family of decoders, as fields of `model.llama`. They suit any number
// of heads, a head_dim of 8 or more, and at least 2 layers.
#pragma once

#include <array>

namespace tessera {

struct DecoderVariant {
  const char* name;
  const char* fields;
  bool has_experts = false;
  bool has_mlp = true;
};

inline constexpr auto kDecoderVariants = std::to_array<DecoderVariant>({
    {"Qwen3", "qk_norm: PER_HEAD rope_scaling { kind: YARN factor: 4 original_length: 16 }"},
    {"Qwen3Moe",
     "qk_norm: PER_HEAD moe { experts: 5 expert_dim: 8 normalize_gates: false } "
     "layer_overrides { indices: 1 dense: true }",
     true},
    {"Olmo3",
     "qk_norm: WHOLE norm_placement: AFTER sliding_window: 3 layer_overrides { every: 2 "
     "sliding_window: 0 rope_scaling { kind: YARN factor: 2 beta_fast: 4 beta_slow: 2 } }"},
    {"Olmoe", "qk_norm: WHOLE clip_qkv: 1.5 moe { experts: 5 bias_update_rate: 0.05 }", true,
     false},
    {"Gemma3",
     "qk_norm: PER_HEAD norm: ZERO_CENTERED_RMS norm_placement: BOTH activation: GELU_TANH "
     "embedding_scale: 3 attention_scale: 0.3 "
     "layer_overrides { all_but_every: 2 sliding_window: 4 rope_theta: 50 }"},
    {"Phi3",
     "rope_dim: 4 rope_scaling { kind: LONG_ROPE original_length: 5 attention_factor: 1.2 "
     "short_factors: [1, 1.5] long_factors: [2, 7] }"},
    {"SmolLm3", "layer_pattern { every: 2 rope_dim: 0 }"},
    {"Granite", "embedding_scale: 5 attention_scale: 0.1 residual_scale: 0.4 logit_scale: 0.25"},
    {"DeepSeekV3",
     "rope_dim: 4 latent_attention { kv_rank: 8 q_rank: 16 value_dim: 6 interleaved_rope: true } "
     "moe { experts: 6 top_k: 3 shared_experts: 1 scores: SIGMOID expert_groups: 3 top_groups: 2 "
     "gate_scale: 2.5 bias_update_rate: 0.05 } layer_overrides { first: 1 dense: true }",
     true},
    {"GptOss",
     "attention_sinks: true activation: CLAMPED_SILU mlp_bias: true attention_bias: true "
     "moe { experts: 5 router_bias: true } rope_scaling { kind: YARN factor: 8 round_range: false "
     "} "
     "layer_overrides { all_but_every: 2 sliding_window: 3 }",
     true, false},
    {"Gpt2",
     "learned_positions: 1024 norm: LAYER gated_mlp: false activation: GELU_TANH "
     "attention_bias: true mlp_bias: true embedding_dropout: 0.1 attention_dropout: 0.1"},
    {"Qwen35",
     "qk_norm: PER_HEAD norm: ZERO_CENTERED_RMS attention_output_gate: true rope_dim: 2 "
     "mixer: GATED_DELTA_NET layer_overrides { every: 2 mixer: ATTENTION } "
     "delta_net { key_heads: 12 key_dim: 5 value_dim: 8 conv_size: 3 }"},
    {"Qwen3Next",
     "qk_norm: PER_HEAD norm: ZERO_CENTERED_RMS attention_output_gate: true "
     "layer_overrides { all_but_every: 2 mixer: GATED_DELTA_NET } "
     "delta_net { key_heads: 12 value_heads: 24 key_dim: 3 value_dim: 8 } "
     "moe { experts: 5 expert_dim: 8 shared_experts: 1 shared_expert_dim: 16 "
     "shared_expert_gate: true }",
     true},
});

}  // namespace tessera
