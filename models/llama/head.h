// The decoder's output layer, and what is made of its logits: the loss, or the next token's scores.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "models/layers/projection.h"
#include "models/layers/regrouping.h"
#include "models/llama/block.h"
#include "models/model.h"

namespace tessera {

// The output layer, applied to one micro-batch. It keeps references to `layout` and `stream`. The
// methods are collectives, and their results are the same on all ranks that have the micro-batch.
class LlamaHead {
 public:
  static constexpr const char* kCrossEntropy = "cross_entropy";
  static constexpr const char* kAccuracy = "token_accuracy";
  static constexpr const char* kZLoss = "z_loss";

  // `features` are the final norm's output, sharded as `held`.
  LlamaHead(Projection output, const ModelLayout& layout, const ResidualLayout& stream,
            at::Tensor features, Sharding held);

  // The sum of the targets' cross-entropies and, if `counts_hits`, the number of targets that are
  // the likeliest token. With a `z_loss_weight` there is also the z-loss. Its gradient comes,
  // weighted, with that of the cross-entropy.
  std::map<std::string, at::Tensor> LossSums(bool counts_hits, double z_loss_weight) const;

  // Each token's cross-entropy: [batch, sequence], differentiable.
  at::Tensor TokenLosses() const;

  // The logits of the token after the last: [batch, vocab_size]. Every rank of the output layer's
  // group must have the same samples.
  at::Tensor NextLogits() const;

 private:
  at::Tensor Targets() const;
  std::optional<int64_t> Chunk(int64_t tokens) const;
  at::Tensor WholeFeatures() const;
  at::Tensor Logits() const;

  Projection output_;
  const ModelLayout& layout_;
  const ResidualLayout& stream_;
  at::Tensor features_;
  Sharding held_;
  Regrouping regrouping_;
  Sharding inside_;
  bool by_vocabulary_;
  Group classes_;  // The ranks that split the vocabulary.
};

}  // namespace tessera
