// The sizes of a Llama, and the rules that they must obey.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "models/layers/rotary.h"

namespace tessera {

struct MoeOptions {
  bool operator==(const MoeOptions&) const = default;

  int64_t experts = 0;
  int64_t top_k = 2;
  int64_t shared_experts = 0;
  double balance_weight = 0.01;

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("experts", experts);
    visit("top_k", top_k);
    visit("shared_experts", shared_experts);
    visit("balance_weight", balance_weight);
  }
};

// The fields match the `Llama` message in configs/config.proto, which describes them. Their
// defaults are defined only here.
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
  RopeScaling rope_scaling;
  bool qkv_bias = false;
  int64_t sliding_window = 0;
  int64_t pad_token_id = -1;
  MoeOptions moe;

  // Names each field, so that the trainer can read it from a config.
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
    visit("rope_scaling", rope_scaling);
    visit("qkv_bias", qkv_bias);
    visit("sliding_window", sliding_window);
    visit("pad_token_id", pad_token_id);
    visit("moe", moe);
  }

  // Returns a copy with every optional field set, or an error that names the field and the fix.
  absl::StatusOr<LlamaOptions> Resolve(int tensor_degree, int context_degree = 1) const;
};

}  // namespace tessera
