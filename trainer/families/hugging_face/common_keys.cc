#include "trainer/families/hugging_face/common_keys.h"

#include <algorithm>
#include <array>
#include <utility>

namespace tessera {
namespace {

// transformers' names. The first for each activation is the one that is written.
constexpr auto kActivations = std::to_array<std::pair<const char*, Activation>>({
    {"silu", Activation::kSilu},
    {"swish", Activation::kSilu},
    {"gelu_pytorch_tanh", Activation::kGeluTanh},
    {"gelu_new", Activation::kGeluTanh},
    {"gelu_fast", Activation::kGeluTanh},
    {"gelu_accurate", Activation::kGeluTanh},
    {"gelu_python_tanh", Activation::kGeluTanh},
    {"gelu", Activation::kGelu},
    {"gelu_python", Activation::kGelu},
});

constexpr const char* kSlidingType = "sliding_attention";
constexpr const char* kFullType = "full_attention";

}  // namespace

void MapCount(const ConfigKeys& keys, const char* key, int64_t& count) {
  constexpr int64_t kMaxCount = int64_t{1} << 14;
  keys.Map(key, count);
  if (count >= 1 && count <= kMaxCount) return;
  keys.Refuse(key, "must be from 1 to 16384");
  count = 1;
}

void MapActivation(const ConfigKeys& keys, const char* key, Activation& activation) {
  const auto* const named = std::ranges::find_if(kActivations, [&](const auto& known) {
    return keys[key] == known.first && (keys.reads() || known.second == activation);
  });
  if (named != kActivations.end()) {
    activation = named->second;
  } else if (keys.reads()) {
    keys.Refuse(key, "only SiLU and GELU are supported");
  } else {
    const auto* const same = std::ranges::find_if(
        kActivations, [&](const auto& known) { return known.second == activation; });
    keys.Set(key, (same != kActivations.end() ? *same : kActivations[0]).first);
  }
}

void MapLlamaKeys(const ConfigKeys& keys, LlamaOptions& options, const char* activation_key) {
  keys.Map("vocab_size", options.vocab_size);
  keys.Map("hidden_size", options.dim);
  MapCount(keys, "num_hidden_layers", options.layers);
  MapCount(keys, "num_attention_heads", options.heads);
  keys.Map("num_key_value_heads", options.kv_heads);
  if (keys.has("num_key_value_heads") && !options.kv_heads) options.kv_heads = options.heads;
  keys.Map("head_dim", options.head_dim);
  options.ffn_dim = options.ffn_dim.value_or(0);
  keys.Map("intermediate_size", *options.ffn_dim);
  MapActivation(keys, activation_key, options.activation);
  keys.Map("rms_norm_eps", options.norm_epsilon);
  keys.Map("initializer_range", options.init_std);
  keys.Map("tie_word_embeddings", options.tie_embeddings);
  keys.Map("attention_dropout", options.attention_dropout);

  std::optional<int64_t> pad;
  if (options.pad_token_id >= 0) pad = options.pad_token_id;
  keys.Map("pad_token_id", pad);
  // A negative id counts from the end, as in Python.
  if (pad) options.pad_token_id = *pad < 0 ? *pad + options.vocab_size : *pad;

  keys.Expect("rope_interleaved", false);
  keys.Expect("is_causal", true);
}

int64_t HeadDim(const LlamaOptions& options) {
  return options.head_dim.value_or(options.dim / options.heads);
}

LayerSet LayersWhere(const LlamaOptions& options,
                     const std::function<bool(const LlamaOptions&)>& has) {
  LayerSet layers(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) layers[i] = has(options.ForLayer(i));
  return layers;
}

void OverrideLayers(const LayerSet& layers, LayerOverride settings, LlamaOptions& options) {
  const int64_t count = std::ssize(layers);
  const int64_t first_in = std::ranges::find(layers, true) - layers.begin();
  const int64_t first_out = std::ranges::find(layers, false) - layers.begin();
  if (first_in == count) return;
  // A pattern still holds if the user changes the number of layers.
  for (const LayerOverride& pattern :
       {LayerOverride{.every = first_in + 1}, LayerOverride{.first = first_out},
        LayerOverride{.all_but_every = first_out + 1}}) {
    int64_t i = 0;
    while (i < count && pattern.Selects(i) == layers[i]) ++i;
    if (i < count) continue;
    settings.first = pattern.first;
    settings.every = pattern.every;
    settings.all_but_every = pattern.all_but_every;
    return options.layer_pattern.push_back(std::move(settings));
  }
  for (int64_t i = 0; i < count; ++i) {
    if (layers[i]) settings.indices.push_back(i);
  }
  options.layer_pattern.push_back(std::move(settings));
}

LayerSet MapWindows(const ConfigKeys& keys, LlamaOptions& options,
                    const std::function<bool(int64_t)>& slides) {
  if (!keys.reads()) {
    Json types = Json::array();
    LayerSet sliding = LayersWhere(options, [&](const LlamaOptions& layer) {
      if (layer.sliding_window > 0) keys.Set("sliding_window", layer.sliding_window);
      types.push_back(layer.sliding_window > 0 ? kSlidingType : kFullType);
      return layer.sliding_window > 0;
    });
    keys.Set("layer_types", types);
    return sliding;
  }
  const Json& types = keys["layer_types"];
  const auto is_known = [](const Json& type) { return type == kSlidingType || type == kFullType; };
  const bool is_listed = types.is_array() && std::ssize(types) == options.layers &&
                         std::ranges::all_of(types, is_known);
  if (!types.is_null() && !is_listed) {
    keys.Refuse("layer_types",
                R"(must have "full_attention" or "sliding_attention" for each layer)");
  }
  LayerSet sliding(options.layers);
  for (int64_t i = 0; i < options.layers; ++i) {
    sliding[i] = is_listed ? types[i] == kSlidingType : slides(i);
  }
  if (std::ranges::count(sliding, true) == 0) return sliding;
  keys.Map("sliding_window", options.sliding_window);
  LayerSet full = sliding;
  full.flip();
  OverrideLayers(full, {.sliding_window = 0}, options);
  return sliding;
}

void MapExperts(const ConfigKeys& keys, LlamaOptions& options, const char* count_key,
                const char* count_alias) {
  MoeOptions& moe = options.moe;
  keys.Need(moe.experts > 0, "moe.experts is 0");
  keys.MapAliased(count_key, count_alias, moe.experts);
  MapCount(keys, "num_experts_per_tok", moe.top_k);
  if (!keys.has_default("router_aux_loss_coef")) {
    moe.balance_weight = 0;
    return;
  }
  // For an even load, transformers' balancing loss is top_k, and Tessera's is 1.
  const auto top_k = static_cast<double>(moe.top_k);
  double coefficient = moe.balance_weight / top_k;
  // Writing leaves "output_router_logits" as it was, as it is a setting of training.
  const bool is_always_on = !keys.has_default("output_router_logits");
  if (coefficient > 0 || is_always_on || keys.reads())
    keys.Map("router_aux_loss_coef", coefficient);
  const bool is_on = keys.Find<bool>("output_router_logits").value_or(false) || is_always_on;
  moe.balance_weight = is_on ? coefficient * top_k : 0;
}

}  // namespace tessera
