// The whole trainer, with a transformer block, an optimizer and a callback of our own.
//
// The block is GPT-J's: attention and a GELU MLP read one norm and run side by side. Made of
// Tessera's layers, it gets FSDP, tensor, sequence and pipeline parallelism, packing,
// recomputation, `verify`, `plan` and `export` with no code for any of them.
#include <cmath>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "models/layers/attention.h"
#include "models/layers/embedding.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "models/layers/norm.h"
#include "trainer/trainer_main.h"
#include "transformer.pb.h"

namespace {

using tessera::MicroBatch;
using tessera::ModelLayout;
using tessera::Sharding;
using tessera::Stage;
using Tensors = std::vector<at::Tensor>;

class ParallelBlock : public tessera::ShardedModule {
 public:
  ParallelBlock(const tessera::AttentionSizes& sizes, const ModelLayout& layout) {
    const tessera::LinearOptions linear{.kernels = layout.kernels};
    norm_ =
        register_module("norm", std::make_shared<tessera::LayerNorm>(sizes.dim, layout.kernels));
    attention_ = register_module(
        "attention", std::make_shared<tessera::Attention>(sizes, layout.tensor, linear));
    up_ = register_module("up", std::make_shared<tessera::ColumnParallelLinear>(
                                    sizes.dim, 4 * sizes.dim, layout.tensor, linear));
    down_ = register_module("down", std::make_shared<tessera::RowParallelLinear>(
                                        4 * sizes.dim, sizes.dim, layout.tensor, linear));
  }

  // `x` is this rank's part of [batch, sequence, dim], and `stream` says which part that is. The
  // layers derive their collectives from it.
  at::Tensor forward(const at::Tensor& x, const Sharding& stream,
                     const tessera::RotaryEmbedding::Tables& rotary, const at::Tensor& mask) const {
    const at::Tensor normed = norm_->forward(x, stream);
    const at::Tensor hidden = at::gelu(up_->forward(normed, stream));  // [..., 4 * dim / tp]
    return x + attention_->forward(normed, stream, rotary, mask) + down_->forward(hidden, stream);
  }

 private:
  std::shared_ptr<tessera::LayerNorm> norm_;
  std::shared_ptr<tessera::Attention> attention_;
  std::shared_ptr<tessera::ColumnParallelLinear> up_;
  std::shared_ptr<tessera::RowParallelLinear> down_;
};

class Transformer : public tessera::Model {
 public:
  static constexpr int64_t kBytes = 256;

  Transformer(const examples::TransformerConfig& config, const ModelLayout& layout)
      : layout_(layout),
        dim_(config.heads() * config.head_dim()),
        rotary_(config.head_dim(), /*theta=*/10000) {
    embedding_ = register_module("embedding", std::make_shared<tessera::VocabParallelEmbedding>(
                                                  kBytes, dim_, layout.tensor));
    const tessera::AttentionSizes sizes{dim_, config.heads(), config.heads(), config.head_dim()};
    for (int64_t i = 0; i < config.layers(); ++i) {
      blocks_.push_back(register_module("block" + std::to_string(i),
                                        std::make_shared<ParallelBlock>(sizes, layout)));
    }
    norm_ = register_module("norm", std::make_shared<tessera::LayerNorm>(dim_, layout.kernels));
    head_ = register_module(
        "head", std::make_shared<tessera::ColumnParallelLinear>(dim_, kBytes, layout.tensor));
  }

  // FSDP gathers the weights of one stage at a time, and a pipeline cuts between stages.
  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    stages.push_back(
        {"embedding", embedding_->parameters(), [this](const Tensors&, const MicroBatch& batch) {
           return Stage::Output{{embedding_->forward(batch.tensors.at("tokens"), StreamOf(batch))}};
         }});
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const auto run = [this, i](const Tensors& x, const MicroBatch& batch) {
        return Stage::Output{{RunBlock(*blocks_[i], x[0], batch)}};
      };
      stages.push_back(
          {"block" + std::to_string(i), blocks_[i]->parameters(), run, /*is_block=*/true});
    }
    Tensors last = norm_->parameters();
    last.push_back(head_->parameters()[0]);
    stages.push_back({"head", last, [this](const Tensors& x, const MicroBatch& batch) {
                        return Stage::Output{.loss_sums = {{"next_byte", LossSum(x[0], batch)}}};
                      }});
    return stages;
  }

  std::vector<tessera::LossTerm> LossTerms() const override {
    const auto count = [](const tessera::Batch& batch) {
      return tessera::CountTargets(batch.at("targets"));
    };
    return {{.name = "next_byte", .count = count}};
  }

  std::optional<int64_t> vocab_size() const override { return kBytes; }

 private:
  // Sequence parallelism splits the residual stream along dim 1. Without it, each rank has it all.
  Sharding StreamOf(const MicroBatch& batch) const {
    const at::Tensor& tokens = batch.tensors.at("tokens");
    return {{tokens.size(0), tokens.size(1), dim_},
            layout_.tensor,
            layout_.sequence_parallel ? tessera::Placement::Split(1)
                                      : tessera::Placement::Replicated()};
  }

  at::Tensor RunBlock(const ParallelBlock& block, const at::Tensor& x, const MicroBatch& batch) {
    const auto& rotary = rotary_.For(batch.tensors.at("tokens").size(1), x.options());
    if (!batch.tensors.contains("positions")) return block.forward(x, StreamOf(batch), rotary, {});
    // In a packed sample, a token at position p of its document sees the p tokens before it.
    const at::Tensor& positions = batch.tensors.at("positions");
    return block.forward(x, StreamOf(batch), rotary.At(positions),
                         tessera::ops::AttentionMask(positions, x, layout_.kernels));
  }

  at::Tensor LossSum(const at::Tensor& x, const MicroBatch& batch) const {
    const Sharding stream = StreamOf(batch);
    const at::Tensor logits = head_->forward(norm_->forward(x, stream), stream);
    return tessera::VocabParallelCrossEntropy(logits, batch.tensors.at("targets"), kBytes,
                                              layout_.tensor)
        .sum();
  }

  ModelLayout layout_;
  int64_t dim_;
  tessera::RotaryEmbedding rotary_;
  std::shared_ptr<tessera::VocabParallelEmbedding> embedding_;
  std::vector<std::shared_ptr<ParallelBlock>> blocks_;
  std::shared_ptr<tessera::LayerNorm> norm_;
  std::shared_ptr<tessera::ColumnParallelLinear> head_;
};

// Lion (Chen et al., 2023). The trainer shards, clips and checkpoints; this is only the rule.
class Lion : public tessera::Optimizer {
 public:
  explicit Lion(const examples::LionConfig& config)
      : beta1_(config.beta1()), beta2_(config.beta2()) {}

  std::vector<std::string> StateNames() const override { return {"exp_avg"}; }

  void Step(const tessera::OptimizerStep& step,
            const std::vector<tessera::ParameterUpdate>& updates) override {
    for (const tessera::ParameterUpdate& update : updates) {
      const at::Tensor& mean = update.state[0];
      update.weight.mul_(1 - step.learning_rate * step.weight_decay);
      update.weight.sub_(mean.lerp(update.gradient, 1 - beta1_).sign_(), step.learning_rate);
      mean.lerp_(update.gradient, 1 - beta2_);
    }
  }

 private:
  double beta1_;
  double beta2_;
};

}  // namespace

int main(int argc, char** argv) {
  tessera::Registry registry;
  registry.AddModel<examples::TransformerConfig>(
      [](const examples::TransformerConfig& config,
         const ModelLayout& layout) -> tessera::Registry::ModelOrError {
        if (config.layers() < 1 || config.head_dim() < 2 || config.head_dim() % 2 != 0) {
          return absl::InvalidArgumentError("layers must be 1 or more, and head_dim even.");
        }
        if (config.heads() < 1 || config.heads() % layout.tensor.size() != 0) {
          return absl::InvalidArgumentError("heads must be a multiple of the tensor degree.");
        }
        return std::make_shared<Transformer>(config, layout);
      });

  registry.AddOptimizer<examples::LionConfig>(
      [](const examples::LionConfig& config, tessera::Kernels) {
        return std::make_shared<Lion>(config);
      });

  // Every rank runs a callback. An error from any of them saves the run and stops it.
  registry.AddStepCallback([](const tessera::StepMetrics& metrics, const tessera::Group& everyone) {
    if (everyone.rank() == 0 && metrics.validation_loss) {
      std::cout << "\nPerplexity: " << std::exp(*metrics.validation_loss) << std::endl;
    }
    return metrics.loss > 100 ? absl::AbortedError("The loss has exploded.") : absl::OkStatus();
  });

  return tessera::TrainerMain(argc, argv, registry);
}
