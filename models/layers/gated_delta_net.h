// A Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Queries, keys and values each
// go through a short causal convolution and then into the gated delta rule, whose output is
// normalized by head and gated. Its time and memory are linear in the sequence.
//
// The heads are sharded over a tensor group. A context group shards the sequence, as in
// autograd/context_recurrence.h.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "autograd/differentiable.h"
#include "models/kv_cache.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/regrouping.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct DeltaNetSizes {
  int64_t dim = 0;
  int64_t key_heads = 0;    // A multiple of the tensor degree.
  int64_t value_heads = 0;  // A multiple of `key_heads`.
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t conv_size = 4;  // The tokens that the convolution sees, the current one included.
};

struct DeltaNetGroups {
  Group tensor;
  Group context;
  // If set, this group shards the output projection, and `forward` needs a Regrouping to it.
  std::optional<Group> output;
};

class GatedDeltaNet : public ShardedModule {
 public:
  struct Sequence {
    int64_t length = 0;  // Over the whole context group.
    // With packing, [batch, this rank's part of the sequence]: each token's position in its
    // document. The state and the convolution start afresh where that is 0.
    at::Tensor positions;
    RecurrentState* cache = nullptr;  // If set, the tokens continue those that it has seen.
  };

  // `options.bias` applies to all projections.
  GatedDeltaNet(const DeltaNetSizes& sizes, DeltaNetGroups groups,
                const LinearOptions& options = {}, double norm_epsilon = 1e-5);

  // `x` is [batch, sequence, dim], sharded as `from`, and the result is sharded as `stream`. Both
  // shardings describe this rank's context-parallel part of the sequence.
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                     const Sequence& sequence, const Regrouping& output = {}) const;

  std::vector<ops::OpUse> Ops() const override;

 private:
  class ConvolutionWeight;

  Tensors Convolve(Tensors qkv, const Sequence& sequence) const;

  DeltaNetSizes sizes_;
  DeltaNetGroups groups_;
  Kernels kernels_;
  // [value heads / tp]. A token's log decay is -exp(A_log) * softplus(a + dt_bias).
  at::Tensor a_log_;
  at::Tensor dt_bias_;
  // To the queries, the keys, the values, the output's gate z, beta's logit b, and a.
  std::vector<std::shared_ptr<ColumnParallelLinear>> in_projs_;
  std::array<std::shared_ptr<ConvolutionWeight>, 3> convolutions_;
  std::shared_ptr<RmsNorm> norm_;
  std::shared_ptr<RowParallelLinear> out_proj_;
};

}  // namespace tessera
