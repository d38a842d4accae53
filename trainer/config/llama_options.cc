#include "trainer/config/llama_options.h"

#include <optional>

namespace tessera {
namespace {

RopeScaling ScalingFrom(const config::RopeScaling& given) {
  RopeScaling scaling{.factor = given.factor(),
                      .low_freq_factor = given.low_freq_factor(),
                      .high_freq_factor = given.high_freq_factor(),
                      .original_length = given.original_length()};
  if (given.kind() == config::RopeScaling::LINEAR) scaling.kind = RopeScaling::Kind::kLinear;
  if (given.kind() == config::RopeScaling::LLAMA3) scaling.kind = RopeScaling::Kind::kLlama3;
  return scaling;
}

}  // namespace

LlamaOptions LlamaOptionsFrom(const config::Llama& llama) {
  const auto if_set = [](bool set, int64_t value) {
    return set ? std::optional(value) : std::nullopt;
  };
  return {.vocab_size = llama.vocab_size(),
          .dim = llama.dim(),
          .layers = llama.layers(),
          .heads = llama.heads(),
          .kv_heads = if_set(llama.has_kv_heads(), llama.kv_heads()),
          .head_dim = if_set(llama.has_head_dim(), llama.head_dim()),
          .ffn_dim = if_set(llama.has_ffn_dim(), llama.ffn_dim()),
          .norm_epsilon = llama.norm_epsilon(),
          .rope_theta = llama.rope_theta(),
          .tie_embeddings = llama.tie_embeddings(),
          .attention_bias = llama.attention_bias(),
          .mlp_bias = llama.mlp_bias(),
          .dropout = llama.dropout(),
          .init_std = llama.init_std(),
          .rope_scaling = ScalingFrom(llama.rope_scaling()),
          .qkv_bias = llama.qkv_bias(),
          .sliding_window = llama.sliding_window(),
          .pad_token_id = llama.pad_token_id(),
          .moe = {llama.moe().experts(), llama.moe().top_k(), llama.moe().shared_experts(),
                  llama.moe().balance_weight()}};
}

}  // namespace tessera
