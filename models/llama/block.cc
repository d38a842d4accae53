#include "models/llama/block.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "autograd/redistribute.h"
#include "parallel/range.h"

namespace tessera {

ResidualLayout::ResidualLayout(const ModelLayout& layout, const MicroBatch& batch, int64_t dim)
    : layout_(layout),
      batch_(batch),
      whole_({batch.tensors.at("tokens").size(0), batch.tensors.at("tokens").size(1), dim},
             layout.context, Placement::Split(1)),
      held_(whole_.LocalShape(), layout.tensor,
            layout.sequence_parallel ? Placement::Split(1) : Placement::Replicated()) {
  whole_ = whole_.WithAxis(layout.tensor, held_.axes()[0].placement);
}

Regrouping ResidualLayout::To(const std::optional<Group>& module) const {
  if (!module) return {};
  const std::vector<int64_t>& shape = whole_.whole_shape();
  const int64_t longest = CeilDiv(CeilDiv(shape[1], layout_.context.size()), layout_.tensor.size());
  return {held_, layout_.tensor, *module, std::max(batch_.most_samples, shape[0]) * longest};
}

std::shared_ptr<Norm> MakeNorm(const LlamaOptions& options, Kernels kernels) {
  if (options.norm == NormKind::kLayer) {
    return std::make_shared<LayerNorm>(options.dim, options.norm_epsilon, kernels);
  }
  return std::make_shared<RmsNorm>(options.dim, options.norm_epsilon, kernels,
                                   options.norm == NormKind::kZeroCenteredRms);
}

LlamaBlock::LlamaBlock(std::string path, LlamaOptions options, ModelLayout layout)
    : path_(std::move(path)), options_(std::move(options)), layout_(std::move(layout)) {
  AddMixer();
  AddFeedForward();
  AddNorms();
}

void LlamaBlock::AddMixer() {
  const LlamaOptions& o = options_;
  if (!o.attends()) {
    delta_net_ = register_module(
        "linear_attn",
        std::make_shared<GatedDeltaNet>(
            o.delta_net_sizes(), DeltaNetGroups{layout_.tensor, layout_.context, layout_.o_proj},
            LinearOptions{false, o.init_std, layout_.kernels}, o.norm_epsilon));
    return;
  }
  const LinearOptions linear{o.attention_bias, o.init_std, layout_.kernels};
  const SoftmaxOptions softmax{o.attention_scale, o.attention_sinks};
  const auto [context, ring] = layout_.ForAttention();
  if (o.is_latent()) {
    attention_ = std::make_shared<LatentAttention>(
        LatentSizes{o.dim, o.heads, o.head_dim.value(), o.rope_dim.value()}, o.latent_attention,
        AttentionGroups{layout_.tensor, context, layout_.o_proj, ring}, linear, softmax);
  } else {
    attention_ = std::make_shared<Attention>(
        AttentionSizes{o.dim, o.heads, o.kv_heads.value(), o.head_dim.value()}, layout_.tensor,
        linear, o.qkv_bias, context, layout_.o_proj,
        AttentionVariant{o.qk_norm, o.norm_epsilon, o.norm == NormKind::kZeroCenteredRms,
                         o.clip_qkv, softmax, o.attention_output_gate},
        ring);
  }
  register_module("self_attn", attention_);
}

void LlamaBlock::AddFeedForward() {
  const LinearOptions linear{options_.mlp_bias, options_.init_std, layout_.kernels};
  const auto feed_forward = [&](int64_t hidden_dim) {
    return std::make_shared<FeedForward>(options_.dim, hidden_dim,
                                         layout_.mlp.value_or(layout_.tensor), linear,
                                         options_.activation, options_.gated_mlp);
  };
  const MoeOptions& moe = options_.moe;
  if (moe.experts == 0) {
    mlp_ = register_module("mlp", feed_forward(options_.ffn_dim.value()));
    return;
  }
  const RouterOptions router{moe.scores,        moe.normalize_gates, moe.gate_scale,
                             moe.expert_groups, moe.top_groups,      moe.router_bias};
  const int64_t width = moe.expert_dim.value();
  moe_ =
      register_module("block_sparse_moe",
                      std::make_shared<MixtureOfExperts>(
                          MixtureSizes{options_.dim, width, moe.experts, moe.top_k},
                          layout_.experts, layout_.tensor, layout_.context, linear,
                          MixtureVariant{router, options_.activation, moe.has_selection_bias()}));
  if (moe.shared_experts > 0) {
    mlp_ = moe_->register_module("shared_experts",
                                 feed_forward(moe.shared_experts * moe.shared_expert_dim.value()));
  }
  if (moe.shared_expert_gate) {
    shared_gate_ = moe_->register_module(
        "shared_expert_gate",
        std::make_shared<Linear>(options_.dim, 1,
                                 LinearOptions{false, options_.init_std, layout_.kernels}));
  }
}

// The names are transformers': Llama's, OLMo 2's or Gemma's.
void LlamaBlock::AddNorms() {
  const auto add = [&](const char* name) {
    return register_module(name, MakeNorm(options_, layout_.kernels));
  };
  const NormPlacement placement = options_.norm_placement;
  if (placement != NormPlacement::kAfter) attention_norms_.before = add("input_layernorm");
  if (placement == NormPlacement::kBefore) {
    mlp_norms_.before = add("post_attention_layernorm");
    return;
  }
  attention_norms_.after = add("post_attention_layernorm");
  if (placement == NormPlacement::kBoth) mlp_norms_.before = add("pre_feedforward_layernorm");
  mlp_norms_.after = add("post_feedforward_layernorm");
}

Kernels LlamaBlock::attention_kernels() const {
  return is_training() && options_.attention_dropout > 0 ? Kernels::kAten : layout_.kernels;
}

// Turns a branch's result into the term that is added to the residual stream.
at::Tensor LlamaBlock::Finish(at::Tensor branch, const BranchNorms& norms,
                              const ResidualLayout& stream, const char* name) const {
  if (norms.after) branch = norms.after->forward(branch, stream.held());
  if (options_.residual_scale != 1) branch = branch * options_.residual_scale;
  return stream.Dropout(branch, is_training() ? options_.dropout : 0, path_ + name);
}

at::Tensor LlamaBlock::Mix(const at::Tensor& x, const Sharding& from, const ResidualLayout& stream,
                           const AttentionInputs& inputs) const {
  KvCache* const all_layers = stream.batch().cache;
  if (delta_net_) {
    const Batch& batch = stream.batch().tensors;
    GatedDeltaNet::Sequence sequence{batch.at("tokens").size(1)};
    if (batch.contains("positions")) sequence.positions = stream.Part("positions");
    if (all_layers != nullptr) sequence.cache = &all_layers->states[path_];
    return delta_net_->forward(x, from, stream.held(), sequence, stream.To(layout_.o_proj));
  }
  SelfAttention::Dropout dropout;
  if (is_training() && options_.attention_dropout > 0) {
    dropout = [&](const at::Tensor& probabilities, const Sharding& sharding) {
      return stream.batch().Dropout(probabilities, sharding, options_.attention_dropout,
                                    path_ + ".self_attn.probabilities");
    };
  }
  LayerKvCache* const cache =
      all_layers != nullptr
          ? &all_layers->layers.try_emplace(path_, options_.sliding_window).first->second
          : nullptr;
  return attention_->forward(x, from, stream.held(), inputs.rotary, inputs.visibility,
                             stream.To(layout_.o_proj), dropout, cache);
}

Stage::Output LlamaBlock::forward(const at::Tensor& x, const ResidualLayout& stream,
                                  const AttentionInputs& inputs) const {
  const Sharding& held = stream.held();
  // Adds the last branch, if it is defined. Returns the residual stream, the next branch's input,
  // and that input's sharding.
  const auto enter = [&](const BranchNorms& norms, const at::Tensor& residual,
                         const at::Tensor& last) {
    if (norms.before) {
      return std::tuple_cat(norms.before->OfSum(residual, last, held),
                            std::tuple(norms.before->Gives(held)));
    }
    const at::Tensor sum = last.defined() ? residual + last : residual;
    return std::tuple(sum, sum, held);
  };

  const auto [residual, input, input_held] = enter(attention_norms_, x, {});
  at::Tensor branch = Mix(input, input_held, stream, inputs);
  const auto [sum, normed, from] =
      enter(mlp_norms_, residual, Finish(branch, attention_norms_, stream, ".self_attn"));

  Stage::Output output;
  const auto feed_forward = [&] {
    const Regrouping mlp = stream.To(layout_.mlp);
    branch = mlp.Leave(mlp_->forward(mlp.Enter(normed, from), mlp.Inside(from), mlp.Inside(held)));
    if (!shared_gate_) return;
    branch = branch * shared_gate_->forward(Redistribute(normed, from, held), held).sigmoid();
  };
  if (!moe_) {
    feed_forward();
  } else {
    // The shared experts compute while the tokens travel to the others.
    const auto [routed, load, z_loss] =
        moe_->forward(normed, from, held, mlp_ ? std::function<void()>(feed_forward) : nullptr);
    branch = mlp_ ? branch + routed : routed;
    output.loss_sums = {{kBalance, load.balance}, {kBusiest, load.busiest}, {kIdle, load.idle}};
    if (z_loss.defined()) output.loss_sums[kRouterZLoss] = z_loss;
    if (options_.moe.bias_update_rate > 0) output.tally = load.counts.sum(0);
  }
  output.activations = {sum + Finish(branch, mlp_norms_, stream, ".mlp")};
  return output;
}

void LlamaBlock::ScaleOutputInit(double factor) const {
  for (const auto& child : named_modules("", /*include_self=*/false)) {
    const std::string& name = child.key();
    if (name.ends_with(".o_proj") || name.ends_with(".out_proj") || name.ends_with(".down_proj") ||
        name.ends_with(".w2")) {
      dynamic_cast<ShardedModule&>(*child.value()).ScaleInit(factor);
    }
  }
}

void LlamaBlock::UpdateSelectionBias(const at::Tensor& tally) const {
  moe_->UpdateSelectionBias(tally, options_.moe.bias_update_rate);
}

}  // namespace tessera
