#include "models/llama/llama.h"

#include <torch/nn/modules/container/modulelist.h>

#include <string>
#include <utility>
#include <vector>

#include "models/layers/attention.h"
#include "models/layers/embedding.h"
#include "models/layers/feed_forward.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "models/layers/norm.h"
#include "models/layers/rotary.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr const char* kCrossEntropy = "cross_entropy";

std::shared_ptr<RmsNorm> MakeNorm(const LlamaOptions& options, const ModelLayout& layout) {
  return std::make_shared<RmsNorm>(options.dim, options.norm_epsilon, layout.kernels);
}

// Where the tokens of a micro-batch stand, and which of them each may see.
struct Geometry {
  RotaryEmbedding::Tables rotary;
  at::Tensor mask;  // Undefined if attention is plainly causal.
};

class Block : public ShardedModule {
 public:
  Block(std::string path, const LlamaOptions& options, const ModelLayout& layout)
      : path_(std::move(path)), dropout_(options.dropout) {
    const AttentionSizes sizes{options.dim, options.heads, options.kv_heads.value(),
                               options.head_dim.value()};
    attention_ = register_module(
        "self_attn", std::make_shared<Attention>(
                         sizes, layout.tensor,
                         LinearOptions{options.attention_bias, options.init_std, layout.kernels},
                         options.qkv_bias));
    mlp_ = register_module("mlp",
                           std::make_shared<FeedForward>(
                               options.dim, options.ffn_dim.value(), layout.tensor,
                               LinearOptions{options.mlp_bias, options.init_std, layout.kernels}));
    attention_norm_ = register_module("input_layernorm", MakeNorm(options, layout));
    mlp_norm_ = register_module("post_attention_layernorm", MakeNorm(options, layout));
  }

  const std::string& path() const { return path_; }

  at::Tensor forward(at::Tensor x, const Sharding& stream, const Geometry& geometry,
                     const MicroBatch& batch) const {
    const auto drop = [&](const at::Tensor& branch, const char* site) {
      return batch.Dropout(branch, stream, is_training() ? dropout_ : 0, path_ + site);
    };
    Sharding normed = attention_norm_->Gives(stream);
    x = x + drop(attention_->forward(attention_norm_->forward(x, stream, normed), normed, stream,
                                     geometry.rotary, geometry.mask),
                 ".self_attn");
    normed = mlp_norm_->Gives(stream);
    return x + drop(mlp_->forward(mlp_norm_->forward(x, stream, normed), normed, stream), ".mlp");
  }

 private:
  std::string path_;
  double dropout_;
  std::shared_ptr<Attention> attention_;
  std::shared_ptr<FeedForward> mlp_;
  std::shared_ptr<RmsNorm> attention_norm_;
  std::shared_ptr<RmsNorm> mlp_norm_;
};

class Llama final : public Model {
 public:
  Llama(const LlamaOptions& options, const ModelLayout& layout)
      : options_(options),
        layout_(layout),
        rotary_(options.head_dim.value(), options.rope_theta, options.rope_scaling) {
    EmbeddingOptions embedding{options.init_std, layout.kernels};
    if (options.pad_token_id >= 0) embedding.padding_id = options.pad_token_id;
    const auto decoder = register_module("model", std::make_shared<torch::nn::Module>());
    embedding_ = decoder->register_module(
        "embed_tokens", std::make_shared<VocabParallelEmbedding>(options.vocab_size, options.dim,
                                                                 layout.tensor, embedding));
    const auto layers = decoder->register_module("layers", torch::nn::ModuleList());
    for (int64_t i = 0; i < options.layers; ++i) {
      blocks_.push_back(std::make_shared<Block>(absl::StrCat("model.layers.", i), options, layout));
      layers->push_back(blocks_.back());
    }
    norm_ = decoder->register_module("norm", MakeNorm(options, layout));
    if (!options.tie_embeddings) {
      head_ = register_module(
          "lm_head", std::make_shared<ColumnParallelLinear>(
                         options.dim, options.vocab_size, layout.tensor,
                         LinearOptions{.init_std = options.init_std, .kernels = layout.kernels}));
    }
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    stages.push_back({"model.embed_tokens", embedding_->parameters(),
                      [this](const Tensors&, const MicroBatch& batch) {
                        return Stage::Output{
                            {embedding_->forward(batch.tensors.at("tokens"), Stream(batch))}};
                      }});
    for (const auto& block : blocks_) {
      stages.push_back({block->path(), block->parameters(),
                        [this, block](const Tensors& x, const MicroBatch& batch) {
                          return Stage::Output{{block->forward(
                              x[0], Stream(batch), GeometryOf(batch.tensors, x[0]), batch)}};
                        },
                        /*is_block=*/true});
    }
    const Tensors head = {norm_->parameters()[0],
                          (head_ ? head_->parameters() : embedding_->parameters())[0]};
    stages.push_back({"lm_head", head, [this](const Tensors& x, const MicroBatch& batch) {
                        return Stage::Output{
                            .loss_sums = {{kCrossEntropy, Losses(x[0], batch).sum()}}};
                      }});
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override {
    return {{.name = kCrossEntropy, .count = [](const Batch& batch) {
               return batch.at("targets").ne(kIgnoredTarget).sum().item<int64_t>();
             }}};
  }

  std::optional<int64_t> vocab_size() const override { return options_.vocab_size; }

  // Only the causal half of attention counts.
  std::optional<double> FlopsPerSample(const Batch& batch) const override {
    const int64_t tokens = batch.at("tokens").size(1);
    const int64_t queries = options_.heads * options_.head_dim.value();
    const int64_t keys = options_.kv_heads.value() * options_.head_dim.value();
    const int64_t block =
        options_.dim * (2 * queries + 2 * keys + 3 * options_.ffn_dim.value()) + queries * tokens;
    const double products = static_cast<double>(options_.layers) * static_cast<double>(block) +
                            static_cast<double>(options_.dim * options_.vocab_size);
    return 6 * products * static_cast<double>(tokens);
  }

 private:
  // How the residual stream, [batch, sequence, dim], is held.
  Sharding Stream(const MicroBatch& batch) const {
    const at::Tensor& tokens = batch.tensors.at("tokens");
    return Sharding({tokens.size(0), tokens.size(1), options_.dim}, layout_.tensor,
                    layout_.sequence_parallel ? Placement::Split(1) : Placement::Replicated());
  }

  // A mask is as large as the logits of a head, so all blocks share that of the latest micro-batch.
  Geometry GeometryOf(const Batch& batch, const at::Tensor& x) {
    const at::Tensor& tokens = batch.at("tokens");
    const int64_t length = tokens.size(1);
    const int64_t window = options_.sliding_window > 0 ? options_.sliding_window : length;
    const RotaryEmbedding::Tables& rotary = rotary_.For(length, x.options());
    const bool packed = batch.contains("positions");
    if (!packed && window >= length) return {rotary};
    const at::Tensor& key = packed ? batch.at("positions") : tokens;
    if (!masked_for_.is_same(key)) {
      const at::Tensor positions = packed ? key : at::arange(length, tokens.options()).unsqueeze(0);
      masked_ = {packed ? rotary.At(positions) : rotary,
                 ops::AttentionMask(positions.clamp_max(window - 1), x, layout_.kernels)};
      masked_for_ = key;
    }
    return masked_;
  }

  at::Tensor Losses(const at::Tensor& x, const MicroBatch& batch) const {
    const Sharding stream = Stream(batch);
    const Sharding normed = norm_->Gives(stream);
    const Projection head = head_ ? head_->AsProjection() : embedding_->AsProjection();
    const bool by_vocabulary = head.Gives(normed).is_split();
    const at::Tensor logits =
        Project({head}, norm_->forward(x, stream, normed), normed,
                by_vocabulary ? Placement::Split(-1) : Placement::Replicated())[0];
    return VocabParallelCrossEntropy(logits, batch.tensors.at("targets"), options_.vocab_size,
                                     by_vocabulary ? layout_.tensor : Group(), layout_.kernels);
  }

  LlamaOptions options_;
  ModelLayout layout_;
  RotaryEmbedding rotary_;
  Geometry masked_;
  at::Tensor masked_for_;
  std::shared_ptr<VocabParallelEmbedding> embedding_;
  std::vector<std::shared_ptr<Block>> blocks_;
  std::shared_ptr<RmsNorm> norm_;
  std::shared_ptr<ColumnParallelLinear> head_;  // Null when the embedding is tied.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> MakeLlama(const LlamaOptions& options,
                                                 const ModelLayout& layout) {
  if (layout.axial.size() > 1) {
    return BadInput("axial.degree is ", layout.axial.size(),
                    ", but a Llama has no grid to split. Use tensor.degree, or model.evoformer.");
  }
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions resolved, options.Resolve(layout.tensor.size()));
  return std::make_shared<Llama>(resolved, layout);
}

}  // namespace tessera
