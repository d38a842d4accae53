// SmolLM3: a Llama with no RoPE in every fourth layer.
#include <algorithm>

#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

// Despite its name, "no_rope_layers" has a 1 for each layer that uses RoPE.
LayerSet MapLayersWithoutRope(const ConfigKeys& keys, const LlamaOptions& options) {
  int64_t interval = 1;
  if (keys.reads()) MapCount(keys, "no_rope_layer_interval", interval);
  std::vector<int64_t> uses_rope(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    uses_rope[i] = static_cast<int64_t>(keys.reads() ? (i + 1) % interval != 0
                                                     : options.ForLayer(i).rope_dim > 0);
  }
  keys.Map("no_rope_layers", uses_rope);
  if (std::ssize(uses_rope) < options.layers) {
    keys.Refuse("no_rope_layers", "must have an entry for each layer");
  }
  uses_rope.resize(options.layers);
  LayerSet without(uses_rope.begin(), uses_rope.end());
  without.flip();
  return without;
}

void MapSmolLm3(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.Map("attention_bias", options.attention_bias);
  keys.Map("mlp_bias", options.mlp_bias);
  const LayerSet without_rope = MapLayersWithoutRope(keys, options);
  const bool has_window =
      keys.Find<bool>("use_sliding_window").value_or(false) && !keys["sliding_window"].is_null();
  const LayerSet sliding =
      MapWindows(keys, options, [&](int64_t layer) { return has_window && without_rope[layer]; });
  keys.Set("use_sliding_window", std::ranges::count(sliding, true) > 0);
  OverrideLayers(without_rope, {.rope_dim = 0}, options);
}

}  // namespace

Family SmolLm3() {
  return {"smollm3", "SmolLM3ForCausalLM",
          R"({"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36,
              "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
              "pad_token_id": 128004, "tie_word_embeddings": true, "rope_theta": 2e6,
              "no_rope_layers": null, "no_rope_layer_interval": 4, "use_sliding_window": false,
              "layer_types": null})",
          MapSmolLm3};
}

}  // namespace tessera
