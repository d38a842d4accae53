// The groups of keys that several families share. Like ConfigKeys::Map, each function reads or
// writes. When writing, the options are a resolved copy that is then thrown away.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "models/llama/options.h"
#include "trainer/families/hugging_face/config_keys.h"

namespace tessera {

// The sizes, the activation, the norms' epsilon, tying, padding and attention's dropout, under
// LlamaConfig's names. Call it first.
void MapLlamaKeys(const ConfigKeys& keys, LlamaOptions& options,
                  const char* activation_key = "hidden_act");

// Maps a count of layers or heads, and refuses one that no later key could be read with.
void MapCount(const ConfigKeys& keys, const char* key, int64_t& count);
void MapActivation(const ConfigKeys& keys, const char* key, Activation& activation);

// The width of a head, before the options are resolved.
int64_t HeadDim(const LlamaOptions& options);

// Whether each layer has a property.
using LayerSet = std::vector<bool>;
LayerSet LayersWhere(const LlamaOptions& options,
                     const std::function<bool(const LlamaOptions& layer)>& has);
// Adds `settings` for those layers to the `layer_pattern`, with the shortest way to select them.
void OverrideLayers(const LayerSet& layers, LayerOverride settings, LlamaOptions& options);

// Maps "sliding_window" and "layer_types". `slides` is the default for a layer's type. Returns the
// layers that have the window.
LayerSet MapWindows(const ConfigKeys& keys, LlamaOptions& options,
                    const std::function<bool(int64_t layer)>& slides);

// The experts' count and top k, and the balancing loss if "output_router_logits" turns it on.
void MapExperts(const ConfigKeys& keys, LlamaOptions& options, const char* count_key,
                const char* count_alias);

// RoPE with one setting for all layers, as transformers 4 or 5 spells it. Only a family with a
// default for "partial_rotary_factor" may have one other than 1. Returns the object that has the
// scaling's keys.
ConfigKeys MapRope(const ConfigKeys& keys, LlamaOptions& options);

// RoPE with one setting for the `sliding` layers and one for the others. transformers 4 has the
// first's base under `local_theta_key`, which may be null.
void MapRopeByLayerType(const ConfigKeys& keys, LlamaOptions& options, const LayerSet& sliding,
                        const char* local_theta_key, double default_local_theta);

}  // namespace tessera
