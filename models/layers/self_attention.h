// What the kinds of causal self-attention share: all that follows the queries, keys and values.
// The heads are sharded over a tensor group.
//
// A context group also shards the sequence. All-to-alls around the attention itself trade that
// sharding for a further sharding of the heads, as in DeepSpeed-Ulysses. A ring keeps the sequence
// sharded, and passes its parts around.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "autograd/differentiable.h"
#include "models/kv_cache.h"
#include "models/layers/linear.h"
#include "models/layers/regrouping.h"
#include "models/layers/rotary.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct AttentionGroups {
  Group tensor;
  Group context;
  // If set, this group shards the output projection, and `forward` needs a Regrouping to it.
  std::optional<Group> output;
  // Optional: the ring over which the sequence is sharded, outside `context`.
  Group ring;
};

struct SoftmaxOptions {
  std::optional<double> scale;  // Of the logits; by default 1 / sqrt(head_dim).
  // Each head learns one more logit, which takes probability from the keys, as in gpt-oss.
  bool sinks = false;
};

class SelfAttention : public ShardedModule {
 public:
  // Gets this rank's part of the probabilities [batch, heads, query, key], and their sharding.
  using Dropout = std::function<at::Tensor(const at::Tensor&, const Sharding&)>;

  // `x` and the result are [batch, sequence, dim], sharded as `stream`. In the second overload `x`
  // is sharded as `from`. `mask` comes from ops::AttentionMask or ops::Visibility::Of, and with
  // `dropout` must be for Kernels::kAten. If the query projection's style leaves its output
  // unsharded, each rank attends with all heads. The shardings describe this rank's
  // context-parallel part of the sequence, while `rotary` and `mask` cover the whole sequence.
  // Under a ring, `mask` comes from RingVisibility. With a `cache` that is not empty, the sequence
  // is one token, which follows those in the cache.
  at::Tensor forward(const at::Tensor& x, const Sharding& stream,
                     const RotaryEmbedding::Tables& rotary,
                     const ops::Visibility& mask = {}) const {
    return forward(x, stream, stream, rotary, mask);
  }
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                     const RotaryEmbedding::Tables& rotary, const ops::Visibility& mask = {},
                     const Regrouping& output = {}, const Dropout& dropout = nullptr,
                     LayerKvCache* cache = nullptr) const;

 protected:
  struct Heads {
    std::vector<at::Tensor> qkv;  // Each is [batch, sequence, this rank's heads, its width].
    bool are_sharded;             // If false, this rank has all heads.
    at::Tensor gate;  // Optional, like the queries. Its sigmoid multiplies the heads' results.
  };

  // `heads` must be a multiple of tp * cp.
  SelfAttention(int64_t heads, AttentionGroups groups, const SoftmaxOptions& softmax,
                Kernels kernels);

  // A subclass calls this last in its constructor.
  void AddOutputProjection(int64_t value_dim, int64_t dim, const LinearOptions& options);

  // Returns the queries and keys after RoPE, and the values. `rotary` covers the tokens of `x`.
  virtual Heads ProjectHeads(const at::Tensor& x, const Sharding& from,
                             const RotaryEmbedding::Tables& rotary) const = 0;

  const Group& tensor() const { return groups_.tensor; }
  Kernels kernels() const { return kernels_; }
  // The attention op at this width, for Ops.
  ops::OpUse AttentionUse(int64_t head_dim) const;

 private:
  at::Tensor Attend(Heads heads, int64_t length, const ops::Visibility& mask,
                    const Dropout& dropout, LayerKvCache* cache) const;
  at::Tensor AttendWhole(Tensors qkv, const std::vector<Range>& parts, ops::Visibility mask,
                         const ops::AttentionOptions& options, LayerKvCache* cache) const;

  int64_t heads_;
  AttentionGroups groups_;
  std::optional<double> scale_;
  Kernels kernels_;
  int64_t output_features_ = 0;
  at::Tensor sinks_;  // [heads], or undefined.
  std::shared_ptr<RowParallelLinear> o_proj_;
};

}  // namespace tessera
