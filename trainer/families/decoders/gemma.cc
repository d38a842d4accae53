// Gemma 3's text model: zero-centered norms on both sides of each branch, a QK-norm of each head,
// and windows with a RoPE base of their own in five layers of six.
#include <cmath>

#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapGemma3(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options, "hidden_activation");
  keys.Map("attention_bias", options.attention_bias);
  int64_t period = 1;
  if (keys.reads()) MapCount(keys, "sliding_window_pattern", period);
  const LayerSet sliding =
      MapWindows(keys, options, [=](int64_t layer) { return (layer + 1) % period != 0; });
  MapRopeByLayerType(keys, options, sliding, "rope_local_base_freq", 1e4);

  int64_t scalar = options.attention_scale ? std::llround(std::pow(*options.attention_scale, -2))
                                           : HeadDim(options);
  keys.Map("query_pre_attn_scalar", scalar);
  options.attention_scale = 1 / std::sqrt(scalar);
  options.embedding_scale = std::sqrt(options.dim);
  options.norm = NormKind::kZeroCenteredRms;
  options.norm_placement = NormPlacement::kBoth;
  options.qk_norm = QkNorm::kPerHead;

  keys.Expect("final_logit_softcapping", nullptr);
  keys.Expect("attn_logit_softcapping", nullptr);
  keys.Expect("use_bidirectional_attention", false);
  keys.Need(options.dim % options.heads == 0, "model.llama.heads does not divide model.llama.dim");
}

}  // namespace

Family Gemma3() {
  return {"gemma3_text", "Gemma3ForCausalLM",
          R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
              "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
              "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
              "max_position_embeddings": 131072, "pad_token_id": 0, "tie_word_embeddings": true,
              "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
              "layer_types": null, "rope_theta": 1e6, "rope_local_base_freq": 1e4})",
          MapGemma3};
}

}  // namespace tessera
