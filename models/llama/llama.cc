#include "models/llama/llama.h"

#include <torch/nn/modules/container/modulelist.h>

#include <string>
#include <vector>

#include "autograd/collectives.h"
#include "autograd/redistribute.h"
#include "models/layers/embedding.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "models/layers/norm.h"
#include "models/layers/rotary.h"
#include "models/llama/block.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr const char* kCrossEntropy = "cross_entropy";

class Llama final : public Model {
 public:
  Llama(const LlamaOptions& options, const ModelLayout& layout)
      : options_(options),
        layout_(layout),
        head_group_(layout.lm_head.value_or(layout.tensor)),
        rotary_(options.head_dim.value(), options.rope_theta, options.rope_scaling) {
    EmbeddingOptions embedding{options.init_std, layout.kernels};
    if (options.pad_token_id >= 0) embedding.padding_id = options.pad_token_id;
    const auto decoder = register_module("model", std::make_shared<torch::nn::Module>());
    embedding_ = decoder->register_module(
        "embed_tokens", std::make_shared<VocabParallelEmbedding>(
                            options.vocab_size, options.dim,
                            options.tie_embeddings ? head_group_ : layout.tensor, embedding));
    const auto layers = decoder->register_module("layers", torch::nn::ModuleList());
    for (int64_t i = 0; i < options.layers; ++i) {
      blocks_.push_back(
          std::make_shared<LlamaBlock>(absl::StrCat("model.layers.", i), options, layout));
      layers->push_back(blocks_.back());
    }
    norm_ = decoder->register_module(
        "norm", std::make_shared<RmsNorm>(options.dim, options.norm_epsilon, layout.kernels));
    if (!options.tie_embeddings) {
      head_ = register_module(
          "lm_head", std::make_shared<ColumnParallelLinear>(
                         options.dim, options.vocab_size, head_group_,
                         LinearOptions{.init_std = options.init_std, .kernels = layout.kernels}));
    }
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    stages.push_back({"model.embed_tokens", embedding_->parameters(),
                      [this](const Tensors&, const MicroBatch& batch) {
                        return Stage::Output{{Embed(ResidualLayoutOf(batch))}};
                      }});
    for (const auto& block : blocks_) {
      stages.push_back({block->path(), block->parameters(),
                        [this, block](const Tensors& x, const MicroBatch& batch) {
                          return block->forward(x[0], ResidualLayoutOf(batch),
                                                AttentionInputsOf(batch, x[0]));
                        },
                        /*is_block=*/true});
    }
    const Tensors head = {norm_->parameters()[0],
                          (head_ ? head_->parameters() : embedding_->parameters())[0]};
    stages.push_back({"lm_head", head, [this](const Tensors& x, const MicroBatch& batch) {
                        return Stage::Output{
                            .loss_sums = {{kCrossEntropy, LossSum(x[0], ResidualLayoutOf(batch))}}};
                      }});
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override {
    const LossTerm cross_entropy{
        kCrossEntropy, 1, [](const Batch& batch) { return CountTargets(batch.at("targets")); }};
    if (options_.moe.experts == 0) return {cross_entropy};
    const auto each = [layers = options_.layers](const Batch& batch) {
      return batch.at("tokens").size(0) * layers;
    };
    return {cross_entropy,
            {LlamaBlock::kBalance, options_.moe.balance_weight, each, /*is_auxiliary=*/true},
            {LlamaBlock::kBusiest, 0, each},
            {LlamaBlock::kIdle, 0, each}};
  }

  std::vector<ops::OpUse> Ops() const override {
    std::vector<ops::OpUse> uses = {{ops::Op::kCrossEntropy}};
    if (options_.sliding_window > 0) {
      const int64_t heads = options_.heads / layout_.tensor.size() / layout_.context.size();
      uses.push_back({ops::Op::kLocalAttention, options_.head_dim.value(), heads});
    }
    return uses;
  }

  // The kernel launches for packed documents depend on the documents' lengths.
  bool IsCapturable(const Batch& batch) const override { return !batch.contains("positions"); }

  bool splits_context() const override { return true; }

  std::optional<int64_t> vocab_size() const override { return options_.vocab_size; }

  // Counts only the causal half of attention, and only the experts that a token goes through.
  std::optional<double> FlopsPerSample(const Batch& batch) const override {
    const int64_t tokens = batch.at("tokens").size(1);
    const int64_t queries = options_.heads * options_.head_dim.value();
    const int64_t keys = options_.kv_heads.value() * options_.head_dim.value();
    const MoeOptions& moe = options_.moe;
    const int64_t hidden =
        options_.ffn_dim.value() * (moe.experts == 0 ? 1 : moe.top_k + moe.shared_experts);
    const int64_t block =
        options_.dim * (2 * queries + 2 * keys + 3 * hidden + moe.experts) + queries * tokens;
    const double products = static_cast<double>(options_.layers) * static_cast<double>(block) +
                            static_cast<double>(options_.dim * options_.vocab_size);
    return 6 * products * static_cast<double>(tokens);
  }

 private:
  ResidualLayout ResidualLayoutOf(const MicroBatch& batch) const {
    return {layout_, batch, options_.dim};
  }

  // A tied embedding is split as the output layer is.
  at::Tensor Embed(const ResidualLayout& stream) const {
    const Regrouping table = head_ ? Regrouping() : stream.To(layout_.lm_head);
    return table.Leave(
        embedding_->forward(table.Share(stream.Part("tokens"), 0), table.Inside(stream.held())));
  }

  // A mask may be as large as one head's logits, so the latest is cached for all blocks to share.
  // Unless examples are packed, it stays valid as long as the rotary tables do.
  AttentionInputs AttentionInputsOf(const MicroBatch& batch, const at::Tensor& x) {
    const int64_t length = batch.tensors.at("tokens").size(1);
    const int64_t window = options_.sliding_window > 0 ? options_.sliding_window : length;
    const RotaryEmbedding::Tables& rotary = rotary_.For(length, x.options());
    const bool packed = batch.tensors.contains("positions");
    const at::Tensor& key = packed ? batch.tensors.at("positions") : rotary.cos;
    auto& [made_for, inputs] = packed ? latest_packed_ : latest_unpacked_;
    if (!made_for.is_same(key)) {
      inputs = {packed ? rotary.At(key) : rotary,
                ops::Visibility::Of(packed ? DocumentsOf(batch) : ops::Documents(), length, window,
                                    x, options_.head_dim.value(), layout_.kernels)};
      made_for = key;
    }
    if (batch.step_on_device.defined()) captured_ = inputs;
    return inputs;
  }

  ops::Documents DocumentsOf(const MicroBatch& batch) const {
    const auto on_host = [&](const char* name) {
      return (batch.on_host.empty() ? batch.tensors : batch.on_host).at(name).cpu();
    };
    const at::Tensor positions = on_host("positions");
    // Do not merge padding here: dropout makes its tokens differ, and the balance loss counts them.
    if (options_.dropout > 0 && options_.moe.experts > 0) return {positions};
    return {positions,
            positions.eq(0) & on_host("tokens").eq(0) & on_host("targets").eq(kIgnoredTarget)};
  }

  at::Tensor LossSum(const at::Tensor& x, const ResidualLayout& stream) const {
    const Regrouping regrouping = stream.To(layout_.lm_head);
    const Sharding normed = norm_->Gives(stream.held());
    const Sharding inside = regrouping.Inside(normed);
    const Projection head = head_ ? head_->AsProjection() : embedding_->AsProjection();
    const bool by_vocabulary = head.Gives(inside).is_split();
    const Group classes = by_vocabulary ? head_group_ : Group();
    const at::Tensor entered = regrouping.Enter(norm_->forward(x, stream.held(), normed), normed);
    const at::Tensor targets = regrouping.Share(stream.Part("targets"), kIgnoredTarget);
    const std::optional<int64_t> chunk = LossChunk(
        targets.numel(), options_.dim, CeilDiv(options_.vocab_size, classes.size()), x.device());
    // With a single chunk, chunking gains less than overlapping the all-gather does.
    const bool overlaps = head.async && classes.size() > 1 && chunk == targets.numel();
    if (chunk && !overlaps && layout_.kernels == Kernels::kFast &&
        head.style == Style{by_vocabulary ? Style::kColumnWise : Style::kReplicated}) {
      const Sharding from = inside.Spanning(head_group_);
      const Sharding whole =
          from.With(head_group_, by_vocabulary ? Placement::Copied() : Placement::Replicated());
      const auto [each, sum] = ChunkedCrossEntropy(Redistribute(entered, from, whole), head.weight,
                                                   targets, options_.vocab_size, classes, *chunk);
      // The value counts this rank's own samples, and the gradient those of the head's whole group.
      return Reduce(regrouping.Sum(each) + (sum - sum.detach()), layout_.context);
    }
    const at::Tensor logits = Project(
        {head}, entered, inside, by_vocabulary ? Placement::Split(-1) : Placement::Replicated())[0];
    const at::Tensor losses =
        VocabParallelCrossEntropy(logits, targets, options_.vocab_size, classes, layout_.kernels);
    return Reduce(regrouping.Sum(losses), layout_.context);
  }

  LlamaOptions options_;
  ModelLayout layout_;
  Group head_group_;
  RotaryEmbedding rotary_;
  // Each cached value is paired with the tensor that it was computed for.
  std::pair<at::Tensor, AttentionInputs> latest_packed_;
  std::pair<at::Tensor, AttentionInputs> latest_unpacked_;
  // Kept alive for a CUDA graph, even if other lengths run between its replays.
  AttentionInputs captured_;
  std::shared_ptr<VocabParallelEmbedding> embedding_;
  std::vector<std::shared_ptr<LlamaBlock>> blocks_;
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
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions resolved,
                           options.Resolve(layout.tensor.size(), layout.context.size()));
  return std::make_shared<Llama>(resolved, layout);
}

}  // namespace tessera
