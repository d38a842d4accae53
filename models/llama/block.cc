#include "models/llama/block.h"

#include <algorithm>
#include <utility>
#include <vector>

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

LlamaBlock::LlamaBlock(std::string path, const LlamaOptions& options, const ModelLayout& layout)
    : path_(std::move(path)), dropout_(options.dropout), layout_(layout) {
  const AttentionSizes sizes{options.dim, options.heads, options.kv_heads.value(),
                             options.head_dim.value()};
  attention_ = register_module(
      "self_attn", std::make_shared<Attention>(
                       sizes, layout.tensor,
                       LinearOptions{options.attention_bias, options.init_std, layout.kernels},
                       options.qkv_bias, layout.context, layout.o_proj));

  const LinearOptions linear{options.mlp_bias, options.init_std, layout.kernels};
  const int64_t ffn_dim = options.ffn_dim.value();
  const auto feed_forward = [&](int64_t hidden_dim) {
    return std::make_shared<FeedForward>(options.dim, hidden_dim,
                                         layout.mlp.value_or(layout.tensor), linear);
  };
  const MoeOptions& moe = options.moe;
  if (moe.experts == 0) {
    mlp_ = register_module("mlp", feed_forward(ffn_dim));
  } else {
    moe_ = register_module("block_sparse_moe",
                           std::make_shared<MixtureOfExperts>(
                               MixtureSizes{options.dim, ffn_dim, moe.experts, moe.top_k},
                               layout.experts, layout.tensor, layout.context, linear));
    if (moe.shared_experts > 0) {
      mlp_ = moe_->register_module("shared_experts", feed_forward(moe.shared_experts * ffn_dim));
    }
  }

  const auto norm = [&] {
    return std::make_shared<RmsNorm>(options.dim, options.norm_epsilon, layout.kernels);
  };
  attention_norm_ = register_module("input_layernorm", norm());
  mlp_norm_ = register_module("post_attention_layernorm", norm());
}

Stage::Output LlamaBlock::forward(const at::Tensor& x, const ResidualLayout& stream,
                                  const AttentionInputs& inputs) const {
  const Sharding& held = stream.held();
  const double dropout = is_training() ? dropout_ : 0;
  Sharding from = attention_norm_->Gives(held);
  const auto [residual, input] = attention_norm_->OfSum(x, {}, held);
  at::Tensor branch = attention_->forward(input, from, held, inputs.rotary, inputs.visibility,
                                          stream.To(layout_.o_proj));
  const auto [sum, normed] =
      mlp_norm_->OfSum(residual, stream.Dropout(branch, dropout, path_ + ".self_attn"), held);

  from = mlp_norm_->Gives(held);
  Stage::Output output;
  if (mlp_) {
    const Regrouping mlp = stream.To(layout_.mlp);
    branch = mlp.Leave(mlp_->forward(mlp.Enter(normed, from), mlp.Inside(from), mlp.Inside(held)));
  }
  if (moe_) {
    const auto [routed, load] = moe_->forward(normed, from, held);
    branch = mlp_ ? branch + routed : routed;
    output.loss_sums = {{kBalance, load.balance}, {kBusiest, load.busiest}, {kIdle, load.idle}};
  }
  output.activations = {sum + stream.Dropout(branch, dropout, path_ + ".mlp")};
  return output;
}

}  // namespace tessera
