#include "models/alphafold/alphafold.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <vector>

#include "absl/strings/str_cat.h"
#include "autograd/differentiable.h"
#include "autograd/redistribute.h"
#include "models/alphafold/heads.h"
#include "models/alphafold/initialization.h"
#include "models/alphafold/recycling.h"
#include "models/alphafold/structure_module.h"
#include "models/alphafold/templates.h"
#include "models/evoformer/embedder.h"
#include "models/evoformer/stack.h"
#include "models/layers/loss.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// A tensor that is drawn anew for each pass.
at::Tensor OfPass(const MicroBatch& batch, const char* name) {
  return batch.tensors.at(name).select(1, batch.pass);
}

MsaAndPair ExtraMasksOf(const MicroBatch& batch) {
  return {OfPass(batch, "extra_mask"), grid::PairMask(batch.tensors.at("residue_mask"))};
}

// The activations between stages begin with the MSA and the pair representation. The MSA's rows are
// the cluster centres, and then the templates.
class AlphaFold final : public Model {
 public:
  AlphaFold(const AlphaFoldOptions& options, const ModelLayout& layout)
      : options_(options),
        layout_(layout),
        embedder_(Add<InputEmbedder>("input_embedder", options.evoformer, layout.kernels)),
        recycling_(
            Add<RecyclingEmbedder>("recycling_embedder", options.evoformer, layout.kernels)) {
    if (options.template_stack.blocks > 0) {
      templates_ = Add<TemplateEmbedder>("template_embedder", options, layout);
    }
    if (options.extra_msa.blocks > 0) AddExtraStack();
    trunk_ = Add<EvoformerStack>("evoformer", options.evoformer, layout);
    structure_ = Add<StructureModule>("structure_module", options, layout);
    heads_ = Add<AlphaFoldHeads>("aux_heads", options, layout.kernels);
    UsePapersInitialization(*this, options.zero_init);
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages = {
        {"input_embedder", EmbeddingParameters(), std::bind_front(&AlphaFold::Embed, this)}};
    if (templates_) std::ranges::move(templates_->Stages(), std::back_inserter(stages));
    if (extra_embedder_) AddExtraStages(stages);
    for (const auto& block : trunk_->blocks()) {
      stages.push_back(StageOf(block, std::bind_front(&AlphaFold::MasksOf, this)));
    }
    stages.push_back({"structure_module",
                      Joined(trunk_->single_projection().parameters(),
                             Joined(structure_->parameters(), heads_->parameters())),
                      std::bind_front(&AlphaFold::Fold, this)});
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override { return heads_->Terms(); }
  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kCrossEntropy}}; }
  Input input() const override { return Input::kAlignments; }
  int64_t max_recycles() const override { return options_.recycles; }

  // Counts only the blocks, and the mean number of recycles.
  std::optional<double> FlopsPerSample(const Batch& batch) const override {
    const int64_t residues = batch.at("query").size(1);
    const int64_t templates = templates_ ? batch.at("template_mask").size(1) : 0;
    double sum =
        templates_ ? static_cast<double>(templates) * templates_->MultiplyAdds(residues) : 0;
    for (const auto& block : extra_blocks_) {
      sum += block->MultiplyAdds(batch.at("extra_msa").size(2), residues);
    }
    for (const auto& block : trunk_->blocks()) {
      sum += block->MultiplyAdds(batch.at("msa").size(2) + templates, residues);
    }
    return sum * static_cast<double>(6 + options_.recycles);
  }

 private:
  template <typename Child, typename... Arguments>
  std::shared_ptr<Child> Add(const char* name, const Arguments&... arguments) {
    return register_module(name, std::make_shared<Child>(arguments...));
  }

  void AddExtraStack() {
    EvoformerOptions sizes = options_.evoformer;
    sizes.msa_dim = options_.extra_msa.dim;
    sizes.msa_heads = options_.extra_msa.heads;
    sizes.msa_head_dim = options_.extra_msa.head_dim;
    extra_embedder_ =
        Add<Module>("extra_msa_embedder")
            ->register_module("linear",
                              std::make_shared<Linear>(
                                  kSequenceFeatures, sizes.msa_dim,
                                  grid::ProjectionOptions(kSequenceFeatures, layout_.kernels)));
    const auto list =
        Add<Module>("extra_msa_stack")->register_module("blocks", std::make_shared<Module>());
    for (int64_t i = 0; i < options_.extra_msa.blocks; ++i) {
      extra_blocks_.push_back(list->register_module(
          absl::StrCat(i),
          std::make_shared<EvoformerBlock>(absl::StrCat("extra_msa_stack.blocks.", i), sizes,
                                           layout_, EvoformerBlock::Columns::kGlobal)));
    }
  }

  // In these stages the extra MSA takes the place of the MSA, which waits behind the pair.
  void AddExtraStages(std::vector<Stage>& stages) const {
    const auto embed = [this](const Tensors& x, const MicroBatch& batch) {
      const Sharding held =
          ShardedByRows(layout_, OfPass(batch, "extra_mask"), options_.extra_msa.dim);
      const auto own = [&](const char* name) { return grid::OwnRows(OfPass(batch, name), held); };
      const at::Tensor features =
          SequenceFeatures(own("extra_msa"), own("extra_deletions"), x[0].scalar_type());
      return Stage::Output{{extra_embedder_->forward(features, held), x[1], x[0]}};
    };
    stages.push_back({"extra_msa_embedder", extra_embedder_->parameters(), embed});
    for (const auto& block : extra_blocks_) stages.push_back(StageOf(block, ExtraMasksOf));
    stages.back().run = [run = stages.back().run](const Tensors& x, const MicroBatch& batch) {
      const Tensors y = run(x, batch).activations;
      return Stage::Output{{y[2], y[1]}};
    };
  }

  Tensors EmbeddingParameters() const {
    return Joined(Joined(embedder_->parameters(), recycling_->parameters()),
                  templates_ ? templates_->ParametersOfRows() : Tensors());
  }

  MsaAndPair MasksOf(const MicroBatch& batch) const {
    const at::Tensor msa = OfPass(batch, "msa_mask");
    return {templates_ ? at::cat({msa, TemplateEmbedder::RowMask(batch.tensors)}, kRowDim) : msa,
            grid::PairMask(batch.tensors.at("residue_mask"))};
  }

  Stage::Output Embed(const Tensors& recycled, const MicroBatch& batch) const {
    const SummedTogether in_one_call(EmbeddingParameters(), layout_.axial.group());
    const MsaAndPair masks = MasksOf(batch);
    const Sharding msa_held = ShardedByRows(layout_, masks.msa, options_.evoformer.msa_dim);
    const Sharding pair_held = ShardedByRows(layout_, masks.pair, options_.evoformer.pair_dim);
    const auto own = [&](const char* name) { return grid::OwnRows(OfPass(batch, name), msa_held); };
    MsaAndPair x = embedder_->forward(
        batch.tensors.at("query"),
        {own("msa"), own("deletions"), own("cluster_profile"), own("cluster_deletions")}, msa_held,
        pair_held);
    x = recycling_->forward(x, recycled, msa_held, pair_held);
    const Range template_rows{batch.tensors.at("msa").size(2), masks.msa.size(kRowDim)};
    if (template_rows.size() > 0) {
      const Range some = ClipTo(msa_held.LocalBox().ranges[kRowDim], template_rows);
      x.msa = at::cat({x.msa, templates_->Rows(batch.tensors, some, msa_held)}, kRowDim);
    }
    return {{x.msa, x.pair}};
  }

  Stage::Output Fold(const Tensors& x, const MicroBatch& batch) const {
    const MsaAndPair masks = MasksOf(batch);
    const Sharding msa_held = ShardedByRows(layout_, masks.msa, options_.evoformer.msa_dim);
    const ResidueRows rows(ShardedByRows(layout_, masks.pair, options_.evoformer.pair_dim));
    const at::Tensor first = FirstRow(x[0], msa_held);
    const Sharding one_row = msa_held.Resized(kRowDim, 1);
    const at::Tensor own =
        Redistribute(first, one_row, one_row.Unsplit(kRowDim, Placement::Split(kColumnDim)))
            .squeeze(kRowDim);
    const at::Tensor single = trunk_->single_projection().forward(own, rows.Of(own));
    const Structure structure = structure_->forward(single, x[1], rows, batch);
    if (!batch.is_last_pass) {
      return {{first.clone(), x[1], rows.All(structure.conformation.BetaCarbons().values)}};
    }
    if (!batch.tensors.contains("atoms")) {
      return {.prediction =
                  heads_->Predict(x[1], structure, rows, batch.tensors.at("residue_mask"))};
    }
    const at::Tensor targets = OfPass(batch, "msa_targets");
    const MicroBatch for_trunk{
        .tensors = {{"msa_mask", masks.msa},
                    {"msa_targets",
                     at::constant_pad_nd(targets, {0, 0, 0, masks.msa.size(1) - targets.size(1)},
                                         kIgnoredTarget)},
                    {"distance_bins", batch.tensors.at("distance_bins")}},
        .wants_pictures = batch.wants_pictures};
    Stage::Output output = heads_->forward({x[0], x[1]}, msa_held, rows.pair(), for_trunk);
    heads_->AddLosses(single, x[1], structure, rows, batch, output);
    return output;
  }

  AlphaFoldOptions options_;
  ModelLayout layout_;
  std::shared_ptr<InputEmbedder> embedder_;
  std::shared_ptr<RecyclingEmbedder> recycling_;
  std::shared_ptr<TemplateEmbedder> templates_;  // These two may be null.
  std::shared_ptr<Linear> extra_embedder_;
  std::vector<std::shared_ptr<EvoformerBlock>> extra_blocks_;
  std::shared_ptr<EvoformerStack> trunk_;
  std::shared_ptr<StructureModule> structure_;
  std::shared_ptr<AlphaFoldHeads> heads_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> MakeAlphaFold(const AlphaFoldOptions& options,
                                                     const ModelLayout& layout) {
  TESSERA_RETURN_IF_ERROR(options.Check(layout.tensor.size()));
  return std::make_shared<AlphaFold>(options, layout);
}

}  // namespace tessera
