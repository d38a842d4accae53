// Causal grouped-query self-attention with RoPE, and optionally QK-norm. SelfAttention has its
// `forward`, and says how it is sharded.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "models/layers/linear.h"
#include "models/layers/self_attention.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct AttentionSizes {
  int64_t dim = 0;
  int64_t heads = 0;     // A multiple of tp * cp, and of `kv_heads`.
  int64_t kv_heads = 0;  // If tp does not divide this, the K and V weights are replicated.
  int64_t head_dim = 0;
};

// An RMSNorm of the queries and one of the keys, before RoPE.
enum class QkNorm : uint8_t {
  kNone,
  kPerHead,  // Of each head, with one weight for all heads, as in Qwen3.
  kWhole,    // Of the whole projection, as in OLMo 2.
};

struct AttentionVariant {
  QkNorm qk_norm = QkNorm::kNone;
  double norm_epsilon = 1e-5;
  bool zero_centered_norm = false;  // The norms multiply by 1 + weight.
  double clip = 0;  // If above 0, bounds the queries, keys and values after the norms.
  SoftmaxOptions softmax;
  // After each head's query, the query projection yields a sigmoid gate for that head's result.
  bool output_gate = false;
};

class Attention : public SelfAttention {
 public:
  // `options.bias` applies to all four projections, and `qkv_bias` only to Q, K and V. For `output`
  // and `ring` see AttentionGroups.
  Attention(const AttentionSizes& sizes, Group group, LinearOptions options = {},
            bool qkv_bias = false, Group context = {}, const std::optional<Group>& output = {},
            const AttentionVariant& variant = {}, Group ring = {});

  std::vector<ops::OpUse> Ops() const override;

 private:
  class NormWeight;

  Heads ProjectHeads(const at::Tensor& x, const Sharding& from,
                     const RotaryEmbedding::Tables& rotary) const override;
  Range KvHeadsOf(int rank) const;
  ops::QkNorm NormFor(const Heads& heads) const;
  at::Tensor ForOwnQueries(const at::Tensor& shared) const;

  AttentionSizes sizes_;
  AttentionVariant variant_;
  Range own_heads_;
  Range own_kv_heads_;
  std::shared_ptr<ColumnParallelLinear> q_proj_;
  std::shared_ptr<ColumnParallelLinear> k_proj_;
  std::shared_ptr<ColumnParallelLinear> v_proj_;
  std::array<std::shared_ptr<NormWeight>, 2> norms_;  // Of the queries and the keys, or null.
};

}  // namespace tessera
