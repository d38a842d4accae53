// The RoPE settings of a config.json. common_keys.h declares the functions.
#include <algorithm>
#include <cmath>

#include "trainer/families/hugging_face/common_keys.h"

namespace tessera {
namespace {

using ScalingKind = RopeScaling::Kind;

constexpr const char* kOriginalLength = "original_max_position_embeddings";
constexpr const char* kMaxLength = "max_position_embeddings";
constexpr const char* kPartial = "partial_rotary_factor";

void ReadYarn(const ConfigKeys& rope, RopeScaling& scaling) {
  // transformers takes a 0 for an absent value.
  const auto nonzero = [&](const char* key, double usual) {
    const double value = rope.Find<double>(key).value_or(0);
    return value != 0 ? value : usual;
  };
  scaling.beta_fast = nonzero("beta_fast", scaling.beta_fast);
  scaling.beta_slow = nonzero("beta_slow", scaling.beta_slow);
  scaling.round_range = rope.Find<bool>("truncate").value_or(true);
  const double own = nonzero("mscale", 0);
  const double all = nonzero("mscale_all_dim", 0);
  if (scaling.attention_factor || own == 0 || all == 0) return;
  const double stretch = 0.1 * std::log(std::max(scaling.factor, 1.0));
  scaling.attention_factor = (own * stretch + 1) / (all * stretch + 1);
}

// `rope` has the scaling's own keys, and `keys` are the model's.
RopeScaling ReadScaling(const ConfigKeys& rope, const ConfigKeys& keys) {
  const char* const kind_key = rope.has("rope_type") ? "rope_type" : "type";
  const Json& kind = rope[kind_key];
  if (kind.is_null() || kind == "default") return {};
  if (kind == "linear") return {ScalingKind::kLinear, rope.Require<double>("factor")};

  RopeScaling scaling;
  const bool is_outside = !keys[kOriginalLength].is_null();
  scaling.original_length = is_outside || rope.has(kOriginalLength)
                                ? (is_outside ? keys : rope).Require<int64_t>(kOriginalLength)
                                : keys.Require<int64_t>(kMaxLength);
  if (kind == "llama3") {
    scaling.kind = ScalingKind::kLlama3;
    scaling.factor = rope.Require<double>("factor");
    scaling.low_freq_factor = rope.Require<double>("low_freq_factor");
    scaling.high_freq_factor = rope.Require<double>("high_freq_factor");
    return scaling;
  }
  scaling.factor = rope["factor"].is_null() ? keys.Require<double>(kMaxLength) /
                                                  static_cast<double>(scaling.original_length)
                                            : rope.Require<double>("factor");
  scaling.attention_factor = rope.Find<double>("attention_factor");
  // The first Phi-3 folders call LongRoPE "su" or "yarn".
  if (kind == "longrope" || (keys["model_type"] == "phi3" && (kind == "su" || kind == "yarn"))) {
    scaling.kind = ScalingKind::kLongRope;
    scaling.short_factors = rope.Require<std::vector<double>>("short_factor");
    scaling.long_factors = rope.Require<std::vector<double>>("long_factor");
  } else if (kind == "yarn") {
    scaling.kind = ScalingKind::kYarn;
    ReadYarn(rope, scaling);
  } else {
    rope.Refuse(kind_key,
                R"(only "default", "linear", "llama3", "yarn" and "longrope" are supported)");
  }
  return scaling;
}

// Also sets the longest context, to a value about which transformers does not warn.
Json WriteScaling(const RopeScaling& scaling, const ConfigKeys& keys) {
  if (scaling.kind == ScalingKind::kNone) return {{"rope_type", "default"}};
  Json json = {{"rope_type", "linear"}, {"factor", scaling.factor}};
  if (scaling.kind == ScalingKind::kLinear) return json;
  json[kOriginalLength] = scaling.original_length;
  if (keys.has_default(kOriginalLength)) keys.Set(kOriginalLength, scaling.original_length);
  if (scaling.attention_factor) json["attention_factor"] = *scaling.attention_factor;
  const double stretched = scaling.factor * static_cast<double>(scaling.original_length);
  const bool is_whole = stretched == std::trunc(stretched) && stretched < 0x1p53;
  const auto longest = is_whole ? static_cast<int64_t>(stretched) : scaling.original_length;
  if (scaling.kind == ScalingKind::kLlama3) {
    json.update({{"rope_type", "llama3"},
                 {"low_freq_factor", scaling.low_freq_factor},
                 {"high_freq_factor", scaling.high_freq_factor}});
    keys.Set(kMaxLength, std::max(keys.Require<int64_t>(kMaxLength), scaling.original_length + 1));
  } else if (scaling.kind == ScalingKind::kYarn) {
    json.update({{"rope_type", "yarn"},
                 {"beta_fast", scaling.beta_fast},
                 {"beta_slow", scaling.beta_slow}});
    if (!scaling.round_range) json["truncate"] = false;
    keys.Set(kMaxLength, longest);
  } else {
    json.update({{"rope_type", "longrope"},
                 {"short_factor", scaling.short_factors},
                 {"long_factor", scaling.long_factors}});
    keys.Set(kMaxLength, std::max(keys.Require<int64_t>(kMaxLength), longest));
  }
  return json;
}

// The options of the first layer in the set, or else of the first layer.
LlamaOptions FirstAmong(const LlamaOptions& options, const LayerSet& layers) {
  return options.ForLayer((std::ranges::find(layers, true) - layers.begin()) % options.layers);
}

// transformers 4 and 5 both read this spelling, except that 4 refuses the "factor" of a Phi-3's
// LongRoPE, without which 5 warns.
void WriteRope(const ConfigKeys& keys, const LlamaOptions& layer) {
  keys.Set("rope_theta", layer.rope_theta);
  const bool is_plain = layer.rope_scaling.kind == ScalingKind::kNone;
  keys.Set("rope_scaling", is_plain && !keys.has_default("rope_parameters")
                               ? Json()
                               : WriteScaling(layer.rope_scaling, keys));
}

}  // namespace

ConfigKeys MapRope(const ConfigKeys& keys, LlamaOptions& options) {
  const auto width = static_cast<double>(HeadDim(options));
  if (!keys.reads()) {
    const LlamaOptions layer = FirstAmong(
        options, LayersWhere(options, [](const LlamaOptions& own) { return own.rope_dim > 0; }));
    WriteRope(keys, layer);
    // transformers rounds the product with the width down.
    const auto rope_dim = static_cast<double>(layer.rope_dim.value());
    const double share = rope_dim / width;
    if (keys.has_default(kPartial) && rope_dim > 0) {
      keys.Set(kPartial, share * width < rope_dim ? std::nextafter(share, 1) : share);
    }
    return keys.Inside("rope_scaling");
  }
  const ConfigKeys rope =
      keys.Inside(keys["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling");
  options.rope_theta = (rope["rope_theta"].is_null() ? keys : rope).Require<double>("rope_theta");
  rope.Expect("full_attention", nullptr);
  rope.Expect("sliding_attention", nullptr);
  options.rope_scaling = ReadScaling(rope, keys);
  const ConfigKeys& partial = rope.has(kPartial) ? rope : keys;
  if (!keys.has_default(kPartial)) partial.Expect(kPartial, 1);
  const double share = partial.Find<double>(kPartial).value_or(1);
  if (share <= 0 || share > 1) {
    partial.Refuse(kPartial, "must be above 0 and at most 1");
  } else if (share < 1) {
    options.rope_dim = static_cast<int64_t>(share * width);
  }
  return rope;
}

void MapRopeByLayerType(const ConfigKeys& keys, LlamaOptions& options, const LayerSet& sliding,
                        const char* local_theta_key, double default_local_theta) {
  if (!keys.reads()) {
    LayerSet others = sliding;
    others.flip();
    const LlamaOptions local = FirstAmong(options, sliding);
    const LlamaOptions global = FirstAmong(options, others);
    Json by_type;
    for (const auto& [type, layer] :
         {std::pair{"sliding_attention", &local}, {"full_attention", &global}}) {
      by_type[type] = WriteScaling(layer->rope_scaling, keys);
      by_type[type]["rope_theta"] = layer->rope_theta;
    }
    keys.Set("rope_parameters", by_type);
    WriteRope(keys, global);
    if (local_theta_key != nullptr) keys.Set(local_theta_key, local.rope_theta);
    return;
  }
  const ConfigKeys by_type = keys.Inside("rope_parameters");
  by_type.Expect("rope_type", nullptr);  // It must be an object for each type of layer.
  const ConfigKeys global = by_type.Inside("full_attention");
  const ConfigKeys local = by_type.Inside("sliding_attention");
  const ConfigKeys older = keys.Inside("rope_scaling");
  for (const ConfigKeys* const place : {&keys, &global, &local, &older}) {
    place->Expect(kPartial, 1);
    place->Expect("truncate", true);  // transformers does not read it here.
  }
  options.rope_theta = (global.has("rope_theta") ? global : keys).Require<double>("rope_theta");
  options.rope_scaling = ReadScaling(keys["rope_scaling"].empty() ? global : older, keys);

  const std::optional<double> older_theta =
      local_theta_key != nullptr ? keys.Find<double>(local_theta_key) : std::nullopt;
  // Both are set even if they equal the global ones, so that a user who changes those, as for a
  // longer context, changes only the layers with full attention.
  OverrideLayers(
      sliding,
      {.rope_theta =
           local.Find<double>("rope_theta").value_or(older_theta.value_or(default_local_theta)),
       .rope_scaling = ReadScaling(local, keys)},
      options);
}

}  // namespace tessera
