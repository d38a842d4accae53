// The whole trainer, with one more model: it predicts each byte from the one before. Data
// parallelism, pipelines, checkpoints, `verify` and `plan` come with the trainer.
#include <ATen/ATen.h>

#include "bigram.pb.h"
#include "models/layers/embedding.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "trainer/trainer_main.h"

using tessera::MicroBatch;
using tessera::Stage;
using Tensors = std::vector<at::Tensor>;

class Bigram : public tessera::Model {
 public:
  static constexpr int64_t kBytes = 256;

  // The layers split themselves over the group that they are given.
  Bigram(int64_t dim, const tessera::Group& tensor)
      : tensor_(tensor),
        embedding_(register_module(
            "embedding", std::make_shared<tessera::VocabParallelEmbedding>(kBytes, dim, tensor))),
        head_(register_module(
            "head", std::make_shared<tessera::ColumnParallelLinear>(dim, kBytes, tensor))) {}

  // FSDP gathers the weights of one stage at a time, and a pipeline cuts between stages.
  std::vector<Stage> Stages() override {
    const auto embed = [this](const Tensors&, const MicroBatch& batch) {
      return Stage::Output{.activations = {embedding_->forward(batch.tensors.at("tokens"))}};
    };
    const auto predict = [this](const Tensors& x, const MicroBatch& batch) {
      const at::Tensor losses = tessera::VocabParallelCrossEntropy(
          head_->forward(x[0]), batch.tensors.at("targets"), kBytes, tensor_);
      return Stage::Output{.loss_sums = {{"next_byte", losses.sum()}}};
    };
    return {{"embedding", embedding_->parameters(), embed}, {"head", head_->parameters(), predict}};
  }

  // A stage gives a sum, which the trainer divides by the count of the whole step.
  std::vector<tessera::LossTerm> LossTerms() const override {
    const auto count = [](const tessera::Batch& batch) {
      return tessera::CountTargets(batch.at("targets"));
    };
    return {{.name = "next_byte", .count = count}};
  }

  std::optional<int64_t> vocab_size() const override { return kBytes; }

 private:
  tessera::Group tensor_;
  std::shared_ptr<tessera::VocabParallelEmbedding> embedding_;
  std::shared_ptr<tessera::ColumnParallelLinear> head_;
};

int main(int argc, char** argv) {
  tessera::Registry registry;
  registry.AddModel<examples::BigramConfig>(
      [](const examples::BigramConfig& config,
         const tessera::ModelLayout& layout) -> tessera::Registry::ModelOrError {
        if (config.dim() < 1) return absl::InvalidArgumentError("dim must be 1 or more.");
        return std::make_shared<Bigram>(config.dim(), layout.tensor);
      });
  return tessera::TrainerMain(argc, argv, registry);
}
