#include "models/evoformer/evoformer.h"

#include <ATen/ATen.h>

#include <vector>

#include "models/evoformer/embedder.h"
#include "models/evoformer/features.h"
#include "models/evoformer/heads.h"
#include "models/evoformer/stack.h"
#include "models/layers/loss.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

MsaAndPair MasksOf(const MicroBatch& batch) {
  const at::Tensor& msa = batch.tensors.at("msa_mask");
  return {msa, grid::PairMask(msa.select(kRowDim, 0))};
}

LossTerm TermOf(const char* name, double weight, const char* targets) {
  return {name, weight, [targets](const Batch& batch) { return CountTargets(batch.at(targets)); }};
}

class Evoformer final : public Model {
 public:
  Evoformer(const EvoformerOptions& options, const ModelLayout& layout)
      : options_(options),
        layout_(layout),
        embedder_(register_module("input_embedder",
                                  std::make_shared<InputEmbedder>(options, layout.kernels))),
        stack_(register_module("evoformer", std::make_shared<EvoformerStack>(options, layout))),
        heads_(register_module("aux_heads",
                               std::make_shared<EvoformerHeads>(options, layout.kernels))) {
    // Only a structure module would train this projection. Freezing it keeps weight decay off it.
    for (const at::Tensor& parameter : stack_->single_projection().parameters()) {
      parameter.requires_grad_(false);
    }
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages;
    stages.push_back({"input_embedder", embedder_->parameters(),
                      [this](const Tensors&, const MicroBatch& batch) { return Embed(batch); }});
    for (const auto& block : stack_->blocks()) stages.push_back(StageOf(block, MasksOf));
    Tensors last = heads_->parameters();
    for (const at::Tensor& parameter : stack_->single_projection().parameters()) {
      last.push_back(parameter);
    }
    stages.push_back({"aux_heads", last, [this](const Tensors& x, const MicroBatch& batch) {
                        return heads_->forward({x[0], x[1]}, MsaSharding(batch),
                                               PairSharding(batch), batch);
                      }});
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override {
    return {TermOf(EvoformerHeads::kMaskedMsa, options_.masked_msa_weight, "msa_targets"),
            TermOf(EvoformerHeads::kDistogram, options_.distogram_weight, "distance_bins")};
  }

  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kCrossEntropy}}; }
  bool IsCapturable(const Batch&) const override { return true; }

  Input input() const override { return Input::kAlignments; }

  // Counts only the blocks; the rest of the model is small beside them.
  std::optional<double> FlopsPerSample(const Batch& batch) const override {
    const at::Tensor& msa = batch.at("msa");
    return 6 * static_cast<double>(options_.blocks) *
           stack_->blocks()[0]->MultiplyAdds(msa.size(kRowDim), msa.size(kColumnDim));
  }

 private:
  // Each sequence is a cluster of its own, so the cluster's profile and mean deletions repeat it.
  Stage::Output Embed(const MicroBatch& batch) const {
    const Sharding held = MsaSharding(batch);
    const at::Tensor& all = batch.tensors.at("msa");
    const at::Tensor msa = grid::OwnRows(all, held);
    const at::Tensor deletions = grid::OwnRows(batch.tensors.at("deletions"), held);
    const MsaAndPair x = embedder_->forward(
        all.select(kRowDim, 0), {msa, deletions, OneHot(msa, kMsaClasses, at::kBool), deletions},
        held, PairSharding(batch));
    return {{x.msa, x.pair}};
  }

  Sharding MsaSharding(const MicroBatch& batch) const {
    return ShardedByRows(layout_, batch.tensors.at("msa_mask"), options_.msa_dim);
  }
  Sharding PairSharding(const MicroBatch& batch) const {
    return ShardedByRows(layout_, batch.tensors.at("distance_bins"), options_.pair_dim);
  }

  EvoformerOptions options_;
  ModelLayout layout_;
  std::shared_ptr<InputEmbedder> embedder_;
  std::shared_ptr<EvoformerStack> stack_;
  std::shared_ptr<EvoformerHeads> heads_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> MakeEvoformer(const EvoformerOptions& options,
                                                     const ModelLayout& layout) {
  TESSERA_RETURN_IF_ERROR(options.Check(layout.tensor.size()));
  return std::make_shared<Evoformer>(options, layout);
}

}  // namespace tessera
