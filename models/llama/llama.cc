#include "models/llama/llama.h"

#include <torch/nn/modules/container/modulelist.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <string>
#include <vector>

#include "models/layers/dpo.h"
#include "models/layers/embedding.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "models/layers/norm.h"
#include "models/llama/block.h"
#include "models/llama/head.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

// The multiply-adds of a mixer's forward for one token, in a sample of `length` tokens. Those of
// the delta rule are the recurrence's, which reads the state twice and writes it once.
int64_t MixerProducts(const LlamaOptions& layer, int64_t length) {
  if (!layer.attends()) {
    const auto [dim, key_heads, heads, key_dim, value_dim, conv_size] = layer.delta_net_sizes();
    return dim * (2 * key_heads * key_dim + heads * (3 * value_dim + 2)) +
           3 * heads * key_dim * value_dim;
  }
  const int64_t width = layer.head_dim.value();
  const int64_t queries = layer.heads * width;
  const auto [kv_rank, q_rank, value_dim, interleaved] = layer.latent_attention;
  const int64_t values = layer.is_latent() ? layer.heads * value_dim : queries;
  int64_t qkv = layer.dim * (queries + 2 * layer.kv_heads.value() * width);
  if (layer.is_latent()) {
    const int64_t rope = layer.rope_dim.value();
    qkv = (q_rank > 0 ? q_rank * (layer.dim + queries) : layer.dim * queries) +
          layer.dim * (kv_rank + rope) + kv_rank * (layer.heads * (width - rope) + values);
  }
  if (layer.attention_output_gate) qkv += layer.dim * queries;
  return qkv + (queries + values) * length / 2 + layer.dim * values;
}

// The same for a whole block.
int64_t ProductsPerToken(const LlamaOptions& layer, int64_t length) {
  const MoeOptions& moe = layer.moe;
  const int64_t hidden = moe.experts == 0
                             ? layer.ffn_dim.value()
                             : moe.expert_dim.value() * moe.top_k +
                                   moe.shared_expert_dim.value_or(0) * moe.shared_experts;
  return MixerProducts(layer, length) +
         layer.dim * ((layer.gated_mlp ? 3 : 2) * hidden + moe.experts);
}

class Llama final : public Model {
 public:
  Llama(const LlamaOptions& options, const ModelLayout& layout)
      : options_(options), layout_(layout), head_group_(layout.lm_head.value_or(layout.tensor)) {
    EmbeddingOptions embedding{options.init_std, layout.kernels};
    if (options.pad_token_id >= 0) embedding.padding_id = options.pad_token_id;
    const auto decoder = register_module("model", std::make_shared<torch::nn::Module>());
    embedding_ = decoder->register_module(
        "embed_tokens", std::make_shared<VocabParallelEmbedding>(
                            options.vocab_size, options.dim,
                            options.tie_embeddings ? head_group_ : layout.tensor, embedding));
    if (options.learned_positions > 0) {
      positions_ = decoder->register_module(
          "embed_positions", std::make_shared<VocabParallelEmbedding>(
                                 options.learned_positions, options.dim, layout.tensor,
                                 EmbeddingOptions{options.init_std, layout.kernels}));
    }
    const auto layers = decoder->register_module("layers", torch::nn::ModuleList());
    for (int64_t i = 0; i < options.layers; ++i) {
      const LlamaOptions layer = options.ForLayer(i);
      blocks_.push_back(
          {std::make_shared<LlamaBlock>(absl::StrCat("model.layers.", i), layer, layout),
           InputsFor(layer)});
      layers->push_back(blocks_.back().block);
      if (options.depth_init == DepthInit::kUnscaled) continue;
      const int64_t depth = options.depth_init == DepthInit::kByDepth ? options.layers : i + 1;
      blocks_.back().block->ScaleOutputInit(1 / std::sqrt(2 * depth));
    }
    norm_ = decoder->register_module("norm", MakeNorm(options, layout.kernels));
    if (!options.tie_embeddings) {
      head_ = register_module(
          "lm_head", std::make_shared<ColumnParallelLinear>(
                         options.dim, options.vocab_size, head_group_,
                         LinearOptions{.init_std = options.init_std, .kernels = layout.kernels}));
    }
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    Tensors tables = embedding_->parameters();
    if (positions_) tables.push_back(positions_->parameters()[0]);
    stages.push_back(
        {"model.embed_tokens", tables, [this](const Tensors&, const MicroBatch& batch) {
           return Stage::Output{{Embed(ResidualLayoutOf(batch))}};
         }});
    for (const auto& [block, inputs] : blocks_) {
      const auto run = [this, block, inputs](const Tensors& x, const MicroBatch& batch) {
        return block->forward(x[0], ResidualLayoutOf(batch),
                              block->options().attends()
                                  ? inputs->For(batch, x[0], block->attention_kernels())
                                  : AttentionInputs());
      };
      stages.push_back(
          {block->path(), block->parameters(), run, /*is_block=*/true, block->buffers()});
      if (block->options().moe.bias_update_rate > 0) {
        stages.back().update_buffers = [block](const at::Tensor& tally) {
          block->UpdateSelectionBias(tally);
        };
      }
    }
    Tensors head = norm_->parameters();
    std::ranges::copy(head_ ? head_->parameters() : embedding_->parameters(),
                      std::back_inserter(head));
    stages.push_back({"lm_head", head, [this](const Tensors& x, const MicroBatch& batch) {
                        return Conclude(x[0], ResidualLayoutOf(batch));
                      }});
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override {
    const auto targets = [](const Batch& batch) { return CountTargets(batch.at("targets")); };
    std::vector<LossTerm> terms = {
        {LlamaHead::kCrossEntropy, 1, targets},
        {.name = LlamaHead::kAccuracy, .weight = 0, .count = targets, .only_in_validation = true}};
    if (loss_.dpo_beta) terms = DpoTerms();
    if (loss_.z_loss_weight > 0) {
      terms.push_back({LlamaHead::kZLoss, loss_.z_loss_weight, targets, /*is_auxiliary=*/true});
    }
    const int64_t layers = CountLayersWithExperts();
    if (layers == 0) return terms;
    const auto each = [layers](const Batch& batch) { return batch.at("tokens").size(0) * layers; };
    terms.insert(terms.end(),
                 {{LlamaBlock::kBalance, options_.moe.balance_weight, each, /*is_auxiliary=*/true},
                  {LlamaBlock::kBusiest, 0, each},
                  {LlamaBlock::kIdle, 0, each}});
    if (loss_.router_z_loss_weight > 0) {
      terms.push_back({LlamaBlock::kRouterZLoss, loss_.router_z_loss_weight,
                       [layers](const Batch& batch) { return batch.at("tokens").numel() * layers; },
                       /*is_auxiliary=*/true});
    }
    return terms;
  }

  bool generates() const override { return true; }

  absl::Status SetLoss(const LossOptions& options) override {
    if (options.dpo_beta && options.z_loss_weight > 0) {
      return BadInput("loss.z_loss_weight is for the cross-entropy, which loss.dpo replaces.");
    }
    if (options.router_z_loss_weight > 0) {
      if (CountLayersWithExperts() == 0) {
        return BadInput("loss.router_z_loss_weight is set, but the model has no experts.");
      }
      for (const auto& [block, inputs] : blocks_) block->EmitRouterZLoss();
    }
    loss_ = options;
    return absl::OkStatus();
  }

  // Dropout would make the model differ from its reference before it has learned anything.
  void train(bool on) override { Model::train(on && !loss_.dpo_beta); }

  std::vector<ops::OpUse> Ops() const override {
    std::vector<ops::OpUse> uses = {{ops::Op::kCrossEntropy}};
    const int64_t heads =
        options_.heads / layout_.tensor.size() / layout_.ForAttention().all_to_all.size();
    for (const auto& [block, inputs] : blocks_) {
      if (block->options().sliding_window == 0) continue;
      uses.push_back({ops::Op::kLocalAttention, AttentionWidth(options_), heads});
    }
    return uses;
  }

  // The kernel launches for packed documents depend on the documents' lengths.
  bool IsCapturable(const Batch& batch) const override { return !batch.contains("positions"); }

  bool splits_context() const override { return true; }

  std::optional<int64_t> vocab_size() const override { return options_.vocab_size; }

  std::optional<int64_t> max_length() const override {
    return positions_ ? std::optional(options_.learned_positions) : std::nullopt;
  }

  // Counts only the causal half of attention, and only the experts that a token goes through.
  std::optional<double> FlopsPerSample(const Batch& batch) const override {
    const int64_t tokens = batch.at("tokens").size(1);
    auto products = static_cast<double>(options_.dim * options_.vocab_size);
    for (const auto& [block, inputs] : blocks_) {
      products += static_cast<double>(ProductsPerToken(block->options(), tokens));
    }
    return 6 * products * static_cast<double>(tokens);
  }

 private:
  struct Layer {
    std::shared_ptr<LlamaBlock> block;
    std::shared_ptr<AttentionInputsCache> inputs;
  };

  int64_t CountLayersWithExperts() const {
    return std::ranges::count_if(
        blocks_, [](const Layer& layer) { return layer.block->options().moe.experts > 0; });
  }

  std::shared_ptr<AttentionInputsCache> InputsFor(const LlamaOptions& layer) const {
    for (const auto& [block, inputs] : blocks_) {
      if (inputs->Serves(layer)) return inputs;
    }
    // Dropout and sinks make padding tokens differ once they see each other, and the experts' load
    // counts those tokens.
    const bool padding_differs =
        options_.dropout > 0 || options_.embedding_dropout > 0 || options_.attention_sinks;
    return std::make_shared<AttentionInputsCache>(layer, layout_.ForAttention(),
                                                  options_.moe.experts == 0 || !padding_differs);
  }

  ResidualLayout ResidualLayoutOf(const MicroBatch& batch) const {
    return {layout_, batch, options_.dim};
  }

  // A tied embedding is split as the output layer is.
  at::Tensor Embed(const ResidualLayout& stream) const {
    const Regrouping table = head_ ? Regrouping() : stream.To(layout_.lm_head);
    const at::Tensor tokens = stream.Part("tokens");
    at::Tensor x =
        table.Leave(embedding_->forward(table.Share(tokens, 0), table.Inside(stream.held())));
    if (options_.embedding_scale != 1) x = x * options_.embedding_scale;
    if (positions_) x = x + positions_->forward(PositionsOf(stream, tokens), stream.held());
    return stream.Dropout(x, is_training() ? options_.embedding_dropout : 0, "model.embed_tokens");
  }

  // The positions of `tokens`, which are this rank's part of the sequence.
  at::Tensor PositionsOf(const ResidualLayout& stream, const at::Tensor& tokens) const {
    const Batch& batch = stream.batch().tensors;
    if (batch.contains("positions")) return stream.Part("positions");
    const Range own = layout_.context.LocalRange(batch.at("tokens").size(1));
    const int64_t cached = stream.batch().cache != nullptr ? stream.batch().cache->length : 0;
    return at::arange(cached + own.begin, cached + own.end, tokens.options()).expand_as(tokens);
  }

  Stage::Output Conclude(const at::Tensor& x, const ResidualLayout& stream) const {
    const Sharding normed = norm_->Gives(stream.held());
    at::Tensor features = norm_->forward(x, stream.held(), normed);
    // The output layer is linear, and its input is much smaller than the logits.
    if (options_.logit_scale != 1) features = features * options_.logit_scale;
    const LlamaHead head(head_ ? head_->AsProjection() : embedding_->AsProjection(), layout_,
                         stream, features, normed);
    if (stream.batch().cache != nullptr) return {.prediction = head.NextLogits()};
    if (stream.batch().wants_token_losses) return {.prediction = head.TokenLosses()};
    if (!loss_.dpo_beta) {
      return {.loss_sums = head.LossSums(/*counts_hits=*/!is_training(), loss_.z_loss_weight)};
    }
    const Batch& batch = stream.batch().tensors;
    const at::Tensor margins = PairMargins(head.TokenLosses(), batch);
    if (!batch.contains(kReferenceMargins)) return {.prediction = margins};
    return {.loss_sums = DpoSums(margins, batch, *loss_.dpo_beta)};
  }

  LlamaOptions options_;
  ModelLayout layout_;
  Group head_group_;
  LossOptions loss_;
  std::shared_ptr<VocabParallelEmbedding> embedding_;
  std::shared_ptr<VocabParallelEmbedding> positions_;  // Null unless positions are learned.
  std::vector<Layer> blocks_;
  std::shared_ptr<Norm> norm_;
  std::shared_ptr<ColumnParallelLinear> head_;  // Null when the embedding is tied.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> MakeLlama(const LlamaOptions& options,
                                                 const ModelLayout& layout) {
  if (layout.axial.size() > 1) {
    return BadInput("axial.degree is ", layout.axial.size(),
                    ", but a Llama has no grid to split. Use tensor.degree, or model.evoformer.");
  }
  TESSERA_ASSIGN_OR_RETURN(
      const LlamaOptions resolved,
      options.Resolve(layout.tensor.size(), layout.ForAttention().all_to_all.size()));
  return std::make_shared<Llama>(resolved, layout);
}

}  // namespace tessera
