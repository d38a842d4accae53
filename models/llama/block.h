// A decoder block, built from its layer's options, and the layout of the residual stream that runs
// through the blocks.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "models/layers/attention.h"
#include "models/layers/feed_forward.h"
#include "models/layers/gated_delta_net.h"
#include "models/layers/mixture_of_experts.h"
#include "models/layers/norm.h"
#include "models/layers/regrouping.h"
#include "models/llama/attention_inputs.h"
#include "models/llama/options.h"
#include "models/model.h"

namespace tessera {

// How the residual stream of a micro-batch, [batch, sequence, dim], is sharded over the ranks. It
// keeps references to `layout` and `batch`, which must outlive it.
class ResidualLayout {
 public:
  ResidualLayout(const ModelLayout& layout, const MicroBatch& batch, int64_t dim);

  // The sharding of this rank's context-parallel part of the sequence, which is all that layers
  // see.
  const Sharding& held() const { return held_; }
  // This rank's context-parallel part of the named tensor of the batch.
  at::Tensor Part(const std::string& name) const {
    return layout_.context.LocalSlice(batch_.tensors.at(name), 1);
  }

  // The Regrouping for a module with its own tensor group, or the identity for nullopt.
  Regrouping To(const std::optional<Group>& module) const;
  at::Tensor Dropout(const at::Tensor& x, double probability, const std::string& site) const {
    return batch_.Dropout(x, whole_, probability, site);
  }
  const MicroBatch& batch() const { return batch_; }

 private:
  const ModelLayout& layout_;
  const MicroBatch& batch_;
  Sharding whole_;
  Sharding held_;
};

// The norm that `options.norm` names, over the residual stream.
std::shared_ptr<Norm> MakeNorm(const LlamaOptions& options, Kernels kernels);

class LlamaBlock : public ShardedModule {
 public:
  // The names of the loss terms that a block with experts emits. See ExpertLoad.
  static constexpr const char* kBalance = "expert_balance";
  static constexpr const char* kBusiest = "busiest_expert_load";
  static constexpr const char* kIdle = "idle_experts";
  static constexpr const char* kRouterZLoss = "router_z_loss";  // After EmitRouterZLoss.

  // `options` are resolved, and are from LlamaOptions::ForLayer.
  LlamaBlock(std::string path, LlamaOptions options, ModelLayout layout);

  const std::string& path() const { return path_; }
  const LlamaOptions& options() const { return options_; }
  // The kernels for which `forward` needs its AttentionInputs.
  Kernels attention_kernels() const;

  // Only attention reads `inputs`. With experts, the tally is how many tokens chose each.
  Stage::Output forward(const at::Tensor& x, const ResidualLayout& stream,
                        const AttentionInputs& inputs) const;
  void UpdateSelectionBias(const at::Tensor& tally) const;

  void EmitRouterZLoss() const {
    if (moe_) moe_->ComputeZLoss();
  }
  // Scales the initial weights of the layers that write to the residual stream.
  void ScaleOutputInit(double factor) const;

 private:
  // The norms around the mixer, or around the feed-forward network. Either may be null.
  struct BranchNorms {
    std::shared_ptr<Norm> before;
    std::shared_ptr<Norm> after;
  };

  void AddMixer();
  void AddFeedForward();
  void AddNorms();
  at::Tensor Mix(const at::Tensor& x, const Sharding& from, const ResidualLayout& stream,
                 const AttentionInputs& inputs) const;
  at::Tensor Finish(at::Tensor branch, const BranchNorms& norms, const ResidualLayout& stream,
                    const char* name) const;

  std::string path_;
  LlamaOptions options_;
  ModelLayout layout_;
  std::shared_ptr<SelfAttention> attention_;  // One of these two is null.
  std::shared_ptr<GatedDeltaNet> delta_net_;
  std::shared_ptr<MixtureOfExperts> moe_;  // Null in a dense layer.
  std::shared_ptr<FeedForward> mlp_;       // With `moe_`, the shared experts, or null.
  std::shared_ptr<Linear> shared_gate_;    // Null unless the shared experts have a gate.
  BranchNorms attention_norms_;
  BranchNorms mlp_norms_;
};

}  // namespace tessera
