#include "models/evoformer/evoformer.h"

#include <ATen/ATen.h>

#include <vector>

#include "models/evoformer/embedder.h"
#include "models/evoformer/heads.h"
#include "models/evoformer/stack.h"
#include "models/layers/loss.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

MsaAndPair MasksOf(const MicroBatch& batch) {
  const at::Tensor& msa = batch.tensors.at("msa_mask");
  const at::Tensor residues = msa.select(kRowDim, 0);
  return {msa, residues.unsqueeze(kColumnDim) & residues.unsqueeze(kRowDim)};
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
                      [this](const Tensors&, const MicroBatch& batch) {
                        const auto [msa, pair] = embedder_->forward(
                            batch.tensors, MsaSharding(batch), PairSharding(batch));
                        return Stage::Output{{msa, pair}};
                      }});
    for (const auto& block : stack_->blocks()) {
      stages.push_back({block->path(), block->parameters(),
                        [block](const Tensors& x, const MicroBatch& batch) {
                          const auto [msa, pair] =
                              block->forward({x[0], x[1]}, MasksOf(batch), batch);
                          return Stage::Output{{msa, pair}};
                        },
                        /*is_block=*/true});
    }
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
    const int64_t sequences = batch.at("msa").size(kRowDim);
    const int64_t residues = batch.at("msa").size(kColumnDim);
    const EvoformerOptions& o = options_;
    const int64_t msa_width = o.msa_heads * o.msa_head_dim;
    const int64_t pair_width = o.pair_heads * o.pair_head_dim;
    const int64_t outer = o.outer_product_dim * o.outer_product_dim;
    const int64_t for_msa_entry =
        2 * o.msa_dim * (5 * msa_width + o.transition_factor * o.msa_dim + o.outer_product_dim) +
        2 * msa_width * (sequences + residues);
    const int64_t for_pair_entry =
        o.pair_dim * (o.msa_heads + outer +
                      2 * (5 * o.multiplication_dim + o.pair_dim + 5 * pair_width + o.pair_heads +
                           o.transition_factor * o.pair_dim)) +
        outer * sequences + 2 * residues * (o.multiplication_dim + 2 * pair_width);
    const auto real = [](int64_t count) { return static_cast<double>(count); };
    return 6 * real(o.blocks * residues) *
           (real(sequences) * real(for_msa_entry) + real(residues) * real(for_pair_entry));
  }

 private:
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
