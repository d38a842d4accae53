#include "models/llama/options.h"

#include <algorithm>
#include <string>
#include <utility>

#include "parallel/bounds.h"
#include "parallel/range.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Far beyond any model, and small enough that no product of two or three sizes overflows.
constexpr int64_t kMaxLayers = 10'000;
constexpr int64_t kMaxExperts = 4096;
constexpr int64_t kMaxExpertsInAll = int64_t{1} << 16;
constexpr int64_t kMaxHeads = int64_t{1} << 14;
constexpr int64_t kMaxFeatures = int64_t{1} << 22;
constexpr int64_t kMaxOverrides = 100;
constexpr int64_t kMaxTaps = 64;

absl::Status CheckRanges(const LlamaOptions& options) {
  const LatentOptions& latent = options.latent_attention;
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"llama.vocab_size", options.vocab_size, 1, kMaxFeatures},
      {"llama.dim", options.dim, 1, kMaxFeatures},
      {"llama.layers", options.layers, 1, kMaxLayers},
      {"llama.heads", options.heads, 1, kMaxHeads},
      {"llama.kv_heads", options.kv_heads.value_or(1), 1, kMaxHeads},
      {"llama.head_dim", options.head_dim.value_or(1), 1, kMaxHeads},
      {"llama.ffn_dim", options.ffn_dim.value_or(1), 1, kMaxFeatures},
      {"llama.learned_positions", options.learned_positions, 0, kMaxFeatures},
      {"latent_attention.kv_rank", latent.kv_rank, 0, kMaxFeatures},
      {"latent_attention.q_rank", latent.q_rank, 0, kMaxFeatures},
      {"latent_attention.value_dim", latent.value_dim, options.is_latent() ? 1 : 0, kMaxHeads},
  }));
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({
      {"llama.norm_epsilon", options.norm_epsilon},
      {"llama.init_std", options.init_std},
      {"llama.embedding_scale", options.embedding_scale},
      {"llama.attention_scale", options.attention_scale.value_or(1)},
      {"llama.residual_scale", options.residual_scale},
      {"llama.logit_scale", options.logit_scale},
  }));
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({{"llama.clip_qkv", options.clip_qkv}}));
  if (options.pad_token_id < -1 || options.pad_token_id >= options.vocab_size) {
    return BadInput("llama.pad_token_id is ", options.pad_token_id,
                    ", but must be below llama.vocab_size (", options.vocab_size,
                    "), or -1 for none.");
  }
  if (!options.gated_mlp && options.activation == Activation::kClampedSilu) {
    return BadInput("llama.gated_mlp is false, but llama.activation CLAMPED_SILU needs a gate.");
  }
  return CheckFractions({{"llama.dropout", options.dropout},
                         {"llama.embedding_dropout", options.embedding_dropout},
                         {"llama.attention_dropout", options.attention_dropout}});
}

// Returns `scaling` with the fields that its kind does not read at their defaults.
RopeScaling WithoutUnusedFields(const RopeScaling& scaling) {
  using enum RopeScaling::Kind;
  RopeScaling used{.kind = scaling.kind};
  if (scaling.kind != kNone) used.factor = scaling.factor;
  if (scaling.kind >= kLlama3) used.original_length = scaling.original_length;
  if (scaling.kind >= kYarn) used.attention_factor = scaling.attention_factor;
  if (scaling.kind == kLlama3) {
    used.low_freq_factor = scaling.low_freq_factor;
    used.high_freq_factor = scaling.high_freq_factor;
  } else if (scaling.kind == kYarn) {
    used.beta_slow = scaling.beta_slow;
    used.beta_fast = scaling.beta_fast;
    used.round_range = scaling.round_range;
  } else if (scaling.kind == kLongRope) {
    used.short_factors = scaling.short_factors;
    used.long_factors = scaling.long_factors;
  }
  return used;
}

absl::Status CheckScaling(const RopeScaling& scaling, int64_t rope_dim) {
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({
      {"llama.rope_scaling.factor", scaling.factor},
      {"llama.rope_scaling.low_freq_factor", scaling.low_freq_factor},
      {"llama.rope_scaling.high_freq_factor", scaling.high_freq_factor},
      {"llama.rope_scaling.original_length", static_cast<double>(scaling.original_length)},
      {"llama.rope_scaling.beta_slow", scaling.beta_slow},
      {"llama.rope_scaling.beta_fast", scaling.beta_fast},
      {"llama.rope_scaling.attention_factor", scaling.Magnitude()},
  }));
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    return BadInput("rope_scaling.high_freq_factor is ", scaling.high_freq_factor,
                    ", but must be above rope_scaling.low_freq_factor (", scaling.low_freq_factor,
                    ").");
  }
  if (scaling.beta_fast < scaling.beta_slow) {
    return BadInput("rope_scaling.beta_fast is ", scaling.beta_fast,
                    ", but must be at least rope_scaling.beta_slow (", scaling.beta_slow, ").");
  }
  if (scaling != WithoutUnusedFields(scaling)) {
    return BadInput(
        "rope_scaling.kind has no use for some of the fields beside it. docs/config.md says which "
        "kinds read each field.");
  }
  if (scaling.kind != RopeScaling::Kind::kLongRope || rope_dim == 0) return absl::OkStatus();
  for (const auto& [name, factors] :
       {std::pair{"rope_scaling.short_factors", &scaling.short_factors},
        {"rope_scaling.long_factors", &scaling.long_factors}}) {
    if (std::ssize(*factors) != rope_dim / 2) {
      return BadInput(name, " has ", factors->size(), " values, but RoPE has ", rope_dim / 2,
                      " frequencies.");
    }
    for (const double factor : *factors) TESSERA_RETURN_IF_ERROR(CheckAboveZero({{name, factor}}));
  }
  return absl::OkStatus();
}

// Checks the fields that a LayerOverride may set. `width_name` says where head_dim came from.
absl::Status CheckLayer(const LlamaOptions& layer, const char* width_name) {
  if (layer.sliding_window < 0) {
    return BadInput("llama.sliding_window is ", layer.sliding_window,
                    ", but must be a number of tokens, or 0 for none.");
  }
  const int64_t width = layer.head_dim.value();
  const int64_t rope_dim = layer.rope_dim.value();
  if (rope_dim > 0 && width % 2 != 0) {
    return BadInput(width_name, " is ", width,
                    ", but RoPE needs an even number of features in a head.");
  }
  if (rope_dim < 0 || rope_dim > width || rope_dim % 2 != 0) {
    return BadInput("llama.rope_dim is ", rope_dim, ", but must be an even number from 0 to ",
                    width, ", the width of a head.");
  }
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({{"llama.rope_theta", layer.rope_theta}}));
  if (layer.rope_scaling.kind == RopeScaling::Kind::kYarn && layer.rope_theta <= 1) {
    return BadInput("llama.rope_theta is ", layer.rope_theta, ", but YaRN needs it above 1.");
  }
  return CheckScaling(layer.rope_scaling, rope_dim);
}

absl::Status CheckOverride(const LayerOverride& entry, const LlamaOptions& options) {
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"layer_overrides.first", entry.first.value_or(1), 1, kMaxLayers},
      {"layer_overrides.every", entry.every.value_or(1), 1, kMaxLayers},
      {"layer_overrides.all_but_every", entry.all_but_every.value_or(2), 2, kMaxLayers},
  }));
  if (entry.indices.empty() && !entry.first && !entry.every && !entry.all_but_every) {
    return BadInput(
        "llama.layer_overrides has an entry that names no layer. Give it indices, first, every or "
        "all_but_every.");
  }
  if (entry.dense && options.moe.experts == 0) {
    return BadInput("layer_overrides.dense is true, but the model has no experts.");
  }
  return absl::OkStatus();
}

absl::Status CheckLayers(const LlamaOptions& resolved, const char* width_name) {
  const std::vector<LayerOverride> overrides = resolved.AllOverrides();
  if (std::ssize(overrides) > kMaxOverrides) {
    return BadInput("llama.layer_overrides may have ", kMaxOverrides, " entries.");
  }
  TESSERA_RETURN_IF_ERROR(CheckLayer(resolved, width_name));
  for (const LayerOverride& entry : overrides) {
    TESSERA_RETURN_IF_ERROR(CheckOverride(entry, resolved));
  }
  // A folder's layer_pattern may name more layers than the config has kept.
  for (const LayerOverride& entry : resolved.layer_overrides) {
    for (const int64_t index : entry.indices) {
      TESSERA_RETURN_IF_ERROR(
          CheckBounds({{"layer_overrides.indices", index, 0, resolved.layers - 1}}));
    }
  }
  for (int64_t i = 0; i < resolved.layers && !overrides.empty(); ++i) {
    if (const absl::Status status = CheckLayer(resolved.ForLayer(i), width_name); !status.ok()) {
      return BadInput("In layer ", i, ", after llama.layer_overrides, ", status.message());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRouting(const MoeOptions& moe) {
  TESSERA_RETURN_IF_ERROR(CheckBounds({{"moe.expert_groups", moe.expert_groups, 1, moe.experts},
                                       {"moe.top_groups", moe.top_groups, 1, moe.expert_groups}}));
  const int64_t group = moe.experts / moe.expert_groups;
  if (moe.experts % moe.expert_groups != 0 || (moe.top_groups < moe.expert_groups && group < 2)) {
    return BadInput("moe.expert_groups is ", moe.expert_groups, ", but must divide moe.experts (",
                    moe.experts, ") into groups of 2 or more.");
  }
  if (moe.top_k < 1 || moe.top_k > moe.top_groups * group) {
    return BadInput("moe.top_k is ", moe.top_k, ", but must be from 1 to ", moe.top_groups * group,
                    moe.expert_groups == 1 ? ", which is moe.experts."
                                           : ", the experts in moe.top_groups groups.");
  }
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({{"moe.gate_scale", moe.gate_scale}}));
  return CheckNotNegative(
      {{"moe.balance_weight", moe.balance_weight}, {"moe.bias_update_rate", moe.bias_update_rate}});
}

absl::Status CheckExperts(const LlamaOptions& options) {
  const MoeOptions& moe = options.moe;
  if (moe == MoeOptions()) return absl::OkStatus();
  if (moe.experts == 0) {
    return BadInput(
        "moe.experts is 0, so the fields beside it have no use. Give a number of experts.");
  }
  TESSERA_RETURN_IF_ERROR(
      CheckBounds({{"moe.experts", moe.experts, 0, kMaxExperts},
                   {"moe.shared_experts", moe.shared_experts, 0, kMaxExperts},
                   {"moe.expert_dim", moe.expert_dim.value_or(1), 1, kMaxFeatures},
                   {"moe.shared_expert_dim", moe.shared_expert_dim.value_or(1), 1, kMaxFeatures}}));
  if (moe.shared_experts == 0 && (moe.shared_expert_dim || moe.shared_expert_gate)) {
    return BadInput("moe.", moe.shared_expert_gate ? "shared_expert_gate" : "shared_expert_dim",
                    " is set, but moe.shared_experts is 0.");
  }
  TESSERA_RETURN_IF_ERROR(CheckRouting(moe));
  if (options.layers * moe.experts > kMaxExpertsInAll) {
    return BadInput("moe.experts is ", moe.experts, " in each of ", options.layers,
                    " layers, but a model may have ", kMaxExpertsInAll, " experts in all.");
  }
  if (!options.gated_mlp) return BadInput("llama.gated_mlp is false, but experts have a gate.");
  return absl::OkStatus();
}

absl::Status CheckLatent(const LlamaOptions& options) {
  if (!options.is_latent()) {
    if (options.latent_attention == LatentOptions()) return absl::OkStatus();
    return BadInput("latent_attention.kv_rank is 0, so the fields beside it have no use.");
  }
  for (const auto& [field, is_set] :
       {std::pair{"kv_heads", options.kv_heads.value_or(options.heads) != options.heads},
        {"qk_norm", options.qk_norm != QkNorm::kNone},
        {"clip_qkv", options.clip_qkv > 0},
        {"attention_output_gate", options.attention_output_gate},
        {"qkv_bias", options.qkv_bias}}) {
    if (is_set) return BadInput("llama.", field, " has no use with llama.latent_attention.");
  }
  return absl::OkStatus();
}

bool HasLayerWith(Mixer mixer, const LlamaOptions& options) {
  for (int64_t i = 0; i < options.layers; ++i) {
    if (options.ForLayer(i).mixer == mixer) return true;
  }
  return false;
}

// Sets the sizes of `options.delta_net`. Its other sizes are resolved.
absl::Status ResolveDeltaNet(LlamaOptions& options, int tensor_degree) {
  DeltaNetOptions& own = options.delta_net;
  if (!options.has_delta_net()) {
    if (own == DeltaNetOptions()) return absl::OkStatus();
    return BadInput(
        "llama.delta_net is set, but no layer uses it. Set mixer: GATED_DELTA_NET, for the model "
        "or in layer_overrides.");
  }
  own.key_heads = own.key_heads.value_or(options.heads);
  own.value_heads = own.value_heads.value_or(*own.key_heads);
  own.key_dim = own.key_dim.value_or(options.head_dim.value());
  own.value_dim = own.value_dim.value_or(*own.key_dim);
  const auto [dim, key_heads, value_heads, key_dim, value_dim, conv_size] =
      options.delta_net_sizes();
  TESSERA_RETURN_IF_ERROR(CheckBounds({{"delta_net.key_heads", key_heads, 1, kMaxHeads},
                                       {"delta_net.value_heads", value_heads, 1, kMaxHeads},
                                       {"delta_net.key_dim", key_dim, 1, kMaxHeads},
                                       {"delta_net.value_dim", value_dim, 1, kMaxHeads},
                                       {"delta_net.conv_size", conv_size, 1, kMaxTaps}}));
  if (value_heads % key_heads != 0) {
    return BadInput("delta_net.value_heads is ", value_heads,
                    ", but must be a multiple of delta_net.key_heads (", key_heads, ").");
  }
  if (key_heads % tensor_degree != 0 && HasLayerWith(Mixer::kGatedDeltaNet, options)) {
    return BadInput("tensor.degree is ", tensor_degree, ", but delta_net.key_heads (", key_heads,
                    ") is not a multiple of it.\nUse a degree of ", ListDivisors(key_heads), ".");
  }
  return absl::OkStatus();
}

absl::Status CheckHeads(const LlamaOptions& options, int tensor_degree, int context_degree) {
  const int64_t heads = options.heads;
  if (options.kv_heads && heads % *options.kv_heads != 0) {
    return BadInput("llama.kv_heads is ", *options.kv_heads, ", but llama.heads (", heads,
                    ") is not a multiple of it.\nUse ", ListDivisors(heads), " KV heads.");
  }
  if (!HasLayerWith(Mixer::kAttention, options)) return absl::OkStatus();
  if (heads % tensor_degree != 0) {
    return BadInput("tensor.degree is ", tensor_degree, ", but llama.heads (", heads,
                    ") is not a multiple of it.\nUse a degree of ", ListDivisors(heads), ".");
  }
  if (const int64_t own = heads / tensor_degree; own % context_degree != 0) {
    return BadInput(
        "context.degree is ", context_degree, " in its all-to-all, but llama.heads (", heads, ")",
        tensor_degree == 1 ? "" : absl::StrCat(" over tensor.degree (", tensor_degree, ")"),
        " is not a multiple of it.\nUse a degree of ", ListDivisors(own),
        ", or a ring, which takes any: context { method: RING }.");
  }
  return absl::OkStatus();
}

}  // namespace

bool LayerOverride::Selects(int64_t layer) const {
  return layer < first.value_or(0) || (every && (layer + 1) % *every == 0) ||
         (all_but_every && (layer + 1) % *all_but_every != 0) ||
         std::ranges::find(indices, layer) != indices.end();
}

std::vector<LayerOverride> LlamaOptions::AllOverrides() const {
  std::vector<LayerOverride> all = layer_pattern;
  all.insert(all.end(), layer_overrides.begin(), layer_overrides.end());
  return all;
}

LlamaOptions LlamaOptions::ForLayer(int64_t layer) const {
  LlamaOptions own = *this;
  own.layer_pattern.clear();
  own.layer_overrides.clear();
  for (const LayerOverride& entry : AllOverrides()) {
    if (!entry.Selects(layer)) continue;
    own.sliding_window = entry.sliding_window.value_or(own.sliding_window);
    if (entry.rope_dim) own.rope_dim = entry.rope_dim;
    own.rope_theta = entry.rope_theta.value_or(own.rope_theta);
    own.rope_scaling = entry.rope_scaling.value_or(own.rope_scaling);
    if (entry.dense) own.moe = {};
    own.mixer = entry.mixer.value_or(own.mixer);
  }
  if (!own.attends()) {
    own.sliding_window = 0;
    own.rope_dim = 0;
  }
  return own;
}

bool LlamaOptions::has_delta_net() const {
  return !attends() || std::ranges::any_of(AllOverrides(), [](const LayerOverride& entry) {
    return entry.mixer == Mixer::kGatedDeltaNet;
  });
}

DeltaNetSizes LlamaOptions::delta_net_sizes() const {
  const auto& [key_heads, value_heads, key_dim, value_dim, conv_size] = delta_net;
  return {dim,      key_heads.value(), value_heads.value(), key_dim.value(), value_dim.value(),
          conv_size};
}

absl::StatusOr<LlamaOptions> LlamaOptions::Resolve(int tensor_degree, int context_degree) const {
  TESSERA_RETURN_IF_ERROR(CheckRanges(*this));
  TESSERA_RETURN_IF_ERROR(CheckExperts(*this));
  TESSERA_RETURN_IF_ERROR(CheckLatent(*this));
  if (!head_dim && dim % heads != 0) {
    return BadInput("llama.heads is ", heads, ", but llama.dim (", dim,
                    ") is not a multiple of it.\nUse ", ListDivisors(dim),
                    " heads, or set llama.head_dim.");
  }
  LlamaOptions resolved = *this;
  resolved.head_dim = head_dim.value_or(dim / heads);
  resolved.kv_heads = kv_heads.value_or(heads);
  resolved.ffn_dim = ffn_dim.value_or(gated_mlp ? RoundUp(CeilDiv(8 * dim, 3), 32) : 4 * dim);
  resolved.rope_dim = rope_dim.value_or(learned_positions > 0 ? 0 : *resolved.head_dim);
  if (moe.experts > 0) resolved.moe.expert_dim = moe.expert_dim.value_or(*resolved.ffn_dim);
  if (moe.shared_experts > 0 && !moe.shared_expert_dim) {
    resolved.moe.shared_expert_dim = resolved.moe.expert_dim;
  }
  TESSERA_RETURN_IF_ERROR(
      CheckLayers(resolved, head_dim ? "llama.head_dim" : "llama.dim / llama.heads"));
  TESSERA_RETURN_IF_ERROR(CheckHeads(*this, tensor_degree, context_degree));
  TESSERA_RETURN_IF_ERROR(ResolveDeltaNet(resolved, tensor_degree));
  return resolved;
}

}  // namespace tessera
