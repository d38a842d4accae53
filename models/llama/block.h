// One of a Llama's blocks, and the residual stream that runs through them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "models/layers/attention.h"
#include "models/layers/feed_forward.h"
#include "models/layers/mixture_of_experts.h"
#include "models/layers/norm.h"
#include "models/layers/regrouping.h"
#include "models/layers/rotary.h"
#include "models/llama/options.h"
#include "models/model.h"

namespace tessera {

// How the ranks hold the residual stream of a micro-batch, [batch, sequence, dim]. It refers to
// both arguments.
class ResidualLayout {
 public:
  ResidualLayout(const ModelLayout& layout, const MicroBatch& batch, int64_t dim);

  // Of this rank's part of the context, which is all that layers see.
  const Sharding& held() const { return held_; }
  // That part of a tensor of the batch.
  at::Tensor Part(const std::string& name) const {
    return layout_.context.LocalSlice(batch_.tensors.at(name), 1);
  }

  // For a module that may have a tensor group of its own.
  Regrouping To(const std::optional<Group>& module) const;
  at::Tensor Dropout(const at::Tensor& x, double probability, const std::string& site) const {
    return batch_.Dropout(x, whole_, probability, site);
  }

 private:
  const ModelLayout& layout_;
  const MicroBatch& batch_;
  Sharding whole_;
  Sharding held_;
};

// Where the tokens of a micro-batch stand, and which of them each may see.
struct AttentionInputs {
  RotaryEmbedding::Tables rotary;
  ops::Visibility visibility;
};

class LlamaBlock : public ShardedModule {
 public:
  // The terms that a block with experts emits, from ExpertLoad.
  static constexpr const char* kBalance = "expert_balance";
  static constexpr const char* kBusiest = "busiest_expert_load";
  static constexpr const char* kIdle = "idle_experts";

  LlamaBlock(std::string path, const LlamaOptions& options, const ModelLayout& layout);

  const std::string& path() const { return path_; }
  Stage::Output forward(const at::Tensor& x, const ResidualLayout& stream,
                        const AttentionInputs& inputs) const;

 private:
  std::string path_;
  double dropout_;
  ModelLayout layout_;
  std::shared_ptr<Attention> attention_;
  std::shared_ptr<MixtureOfExperts> moe_;  // Null in a dense model.
  std::shared_ptr<FeedForward> mlp_;       // Beside `moe_` it is the shared experts, if any.
  std::shared_ptr<RmsNorm> attention_norm_;
  std::shared_ptr<RmsNorm> mlp_norm_;
};

}  // namespace tessera
