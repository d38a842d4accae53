// Multi-head latent attention (MLA), as in DeepSeek-V3. Queries, keys and values are expanded from
// narrow latent vectors, and all heads share the part of the key that RoPE rotates. SelfAttention
// has its `forward`, and says how it is sharded.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/self_attention.h"

namespace tessera {

struct LatentOptions {
  bool operator==(const LatentOptions&) const = default;

  int64_t kv_rank = 0;  // The width of the keys' and values' latent.
  int64_t q_rank = 0;   // The width of the queries' latent, or 0 to project them directly.
  int64_t value_dim = 0;
  bool interleaved_rope = true;  // RoPE pairs neighbouring features, not the two halves.

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("kv_rank", kv_rank);
    visit("q_rank", q_rank);
    visit("value_dim", value_dim);
    visit("interleaved_rope", interleaved_rope);
  }
};

struct LatentSizes {
  int64_t dim = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;  // Of a query or a key, whose last `rope_dim` features are rotated.
  int64_t rope_dim = 0;
};

class LatentAttention : public SelfAttention {
 public:
  // `options.bias` applies to the projections into the latents, and to the output projection.
  LatentAttention(const LatentSizes& sizes, const LatentOptions& latent, AttentionGroups groups,
                  const LinearOptions& options = {}, const SoftmaxOptions& softmax = {});

  std::vector<ops::OpUse> Ops() const override;

 private:
  Heads ProjectHeads(const at::Tensor& x, const Sharding& from,
                     const RotaryEmbedding::Tables& rotary) const override;
  at::Tensor InHalves(const at::Tensor& rotated) const;

  LatentSizes sizes_;
  LatentOptions latent_;
  std::shared_ptr<ParallelLinear> q_down_;  // These two are null without a query latent.
  std::shared_ptr<RmsNorm> q_norm_;
  std::shared_ptr<ColumnParallelLinear> q_up_;
  std::shared_ptr<ParallelLinear> kv_down_;
  std::shared_ptr<RmsNorm> kv_norm_;
  std::shared_ptr<ColumnParallelLinear> kv_up_;
};

}  // namespace tessera
