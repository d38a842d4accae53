#include "models/llama/options.h"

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

absl::Status CheckRanges(const LlamaOptions& options) {
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"llama.vocab_size", options.vocab_size, 1, kMaxFeatures},
      {"llama.dim", options.dim, 1, kMaxFeatures},
      {"llama.layers", options.layers, 1, kMaxLayers},
      {"llama.heads", options.heads, 1, kMaxHeads},
      {"llama.kv_heads", options.kv_heads.value_or(1), 1, kMaxHeads},
      {"llama.head_dim", options.head_dim.value_or(1), 1, kMaxHeads},
      {"llama.ffn_dim", options.ffn_dim.value_or(1), 1, kMaxFeatures},
  }));
  const RopeScaling& scaling = options.rope_scaling;
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({
      {"llama.norm_epsilon", options.norm_epsilon},
      {"llama.rope_theta", options.rope_theta},
      {"llama.rope_scaling.factor", scaling.factor},
      {"llama.rope_scaling.low_freq_factor", scaling.low_freq_factor},
      {"llama.rope_scaling.high_freq_factor", scaling.high_freq_factor},
      {"llama.rope_scaling.original_length", static_cast<double>(scaling.original_length)},
      {"llama.init_std", options.init_std},
  }));
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    return BadInput("rope_scaling.high_freq_factor is ", scaling.high_freq_factor,
                    ", but must be above rope_scaling.low_freq_factor (", scaling.low_freq_factor,
                    ").");
  }
  const RopeScaling usual;
  if ((scaling.kind == RopeScaling::Kind::kNone && scaling.factor != usual.factor) ||
      (scaling.kind != RopeScaling::Kind::kLlama3 &&
       (scaling.low_freq_factor != usual.low_freq_factor ||
        scaling.high_freq_factor != usual.high_freq_factor ||
        scaling.original_length != usual.original_length))) {
    return BadInput(
        "rope_scaling.kind has no use for some of the fields beside it. NONE takes a factor of 1, "
        "LINEAR any factor, and LLAMA3 all fields.");
  }
  if (options.sliding_window < 0) {
    return BadInput("llama.sliding_window is ", options.sliding_window,
                    ", but must be a number of tokens, or 0 for none.");
  }
  if (options.pad_token_id < -1 || options.pad_token_id >= options.vocab_size) {
    return BadInput("llama.pad_token_id is ", options.pad_token_id,
                    ", but must be below llama.vocab_size (", options.vocab_size,
                    "), or -1 for none.");
  }
  return CheckFractions({{"llama.dropout", options.dropout}});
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
                   {"moe.shared_experts", moe.shared_experts, 0, kMaxExperts}}));
  if (moe.top_k < 1 || moe.top_k > moe.experts) {
    return BadInput("moe.top_k is ", moe.top_k, ", but must be from 1 to ", moe.experts,
                    ", which is moe.experts.");
  }
  if (options.layers * moe.experts > kMaxExpertsInAll) {
    return BadInput("moe.experts is ", moe.experts, " in each of ", options.layers,
                    " layers, but a model may have ", kMaxExpertsInAll, " experts in all.");
  }
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({{"moe.balance_weight", moe.balance_weight}}));
  if (options.mlp_bias) return BadInput("llama.mlp_bias is true, but experts have no biases.");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LlamaOptions> LlamaOptions::Resolve(int tensor_degree, int context_degree) const {
  TESSERA_RETURN_IF_ERROR(CheckRanges(*this));
  TESSERA_RETURN_IF_ERROR(CheckExperts(*this));
  if (!head_dim && dim % heads != 0) {
    return BadInput("llama.heads is ", heads, ", but llama.dim (", dim,
                    ") is not a multiple of it.\nUse ", ListDivisors(dim),
                    " heads, or set llama.head_dim.");
  }
  const int64_t width = head_dim.value_or(dim / heads);
  if (width % 2 != 0) {
    return BadInput(head_dim ? "llama.head_dim" : "llama.dim / llama.heads", " is ", width,
                    ", but RoPE needs an even number of features in a head.");
  }
  if (kv_heads && heads % *kv_heads != 0) {
    return BadInput("llama.kv_heads is ", *kv_heads, ", but llama.heads (", heads,
                    ") is not a multiple of it.\nUse ", ListDivisors(heads), " KV heads.");
  }
  if (heads % tensor_degree != 0) {
    return BadInput("tensor.degree is ", tensor_degree, ", but llama.heads (", heads,
                    ") is not a multiple of it.\nUse a degree of ", ListDivisors(heads), ".");
  }
  if (const int64_t own = heads / tensor_degree; own % context_degree != 0) {
    return BadInput(
        "context.degree is ", context_degree, ", but llama.heads (", heads, ")",
        tensor_degree == 1 ? "" : absl::StrCat(" over tensor.degree (", tensor_degree, ")"),
        " is not a multiple of it.\nUse a degree of ", ListDivisors(own), ".");
  }
  LlamaOptions resolved = *this;
  resolved.head_dim = width;
  resolved.kv_heads = kv_heads.value_or(heads);
  resolved.ffn_dim = ffn_dim.value_or(RoundUp(CeilDiv(8 * dim, 3), 32));
  return resolved;
}

}  // namespace tessera
