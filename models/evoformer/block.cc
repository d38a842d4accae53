#include "models/evoformer/block.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"
#include "models/layers/shared_dropout.h"

namespace tessera {
namespace {

constexpr auto kRows = AxialAttention::kRows;
constexpr auto kColumns = AxialAttention::kColumns;

template <typename Child, typename... Arguments>
std::shared_ptr<Child> Add(torch::nn::Module& parent, const char* name,
                           const Arguments&... arguments) {
  return parent.register_module(name, std::make_shared<Child>(arguments...));
}

PairStackOptions PairStackOf(const EvoformerOptions& options) {
  return {{options.pair_dim, options.pair_heads, options.pair_head_dim},
          options.multiplication_dim,
          options.transition_factor,
          options.pair_dropout};
}

}  // namespace

Sharding ShardedByRows(const ModelLayout& layout, const at::Tensor& mask, int64_t channels) {
  return layout.axial.ByRows({mask.size(0), mask.size(1), mask.size(2), channels})
      .WithAxis(layout.tensor,
                layout.sequence_parallel ? Placement::Split(kRowDim) : Placement::Replicated());
}

EvoformerBlock::EvoformerBlock(std::string path, const EvoformerOptions& options,
                               const ModelLayout& layout, Columns columns)
    : path_(std::move(path)), options_(options), layout_(layout) {
  const Group& tensor = layout.tensor;
  const Kernels kernels = layout.kernels;
  const int64_t msa = options.msa_dim;
  const int64_t pair = options.pair_dim;
  const AxialAttentionSizes msa_heads{msa, options.msa_heads, options.msa_head_dim};

  Module& row = *Add<Module>(*this, "msa_att_row");
  row_norm_ = Add<LayerNorm>(row, "layer_norm_m", msa, kernels);
  row_bias_norm_ = Add<LayerNorm>(row, "layer_norm_z", pair, kernels);
  row_bias_ = Add<Linear>(row, "linear_z", pair, options.msa_heads,
                          grid::ProjectionOptions(pair, kernels, /*bias=*/false));
  row_attention_ = Add<AxialAttention>(row, "mha", kRows, msa_heads, tensor, kernels);
  Module& outer = *Add<Module>(*this, "msa_att_col");
  Module& column = columns == Columns::kGlobal ? outer : *Add<Module>(outer, "_msa_att");
  column_norm_ = Add<LayerNorm>(column, "layer_norm_m", msa, kernels);
  if (columns == Columns::kGlobal) {
    global_attention_ = Add<GlobalAttention>(column, "global_attention", msa_heads, kernels);
  } else {
    column_attention_ = Add<AxialAttention>(column, "mha", kColumns, msa_heads, tensor, kernels);
  }
  msa_transition_ = Add<Transition>(*this, "msa_transition", msa, options.transition_factor * msa,
                                    tensor, kernels);
  outer_product_ = Add<OuterProductMean>(*this, "outer_product_mean", msa,
                                         options.outer_product_dim, pair, kernels);

  pair_stack_ = Add<PairStack>(*this, "pair_stack", path_, PairStackOf(options), layout);
}

MsaAndPair EvoformerBlock::forward(MsaAndPair x, const MsaAndPair& masks,
                                   const MicroBatch& batch) const {
  const SummedTogether in_one_call(parameters(), layout_.axial.group());
  const Sharding rows = ShardedByRows(layout_, masks.msa, options_.msa_dim);
  GridResidual msa(std::move(x.msa), rows);
  const Sharding columns = msa.ByColumns();
  GridResidual pair(std::move(x.pair), ShardedByRows(layout_, masks.pair, options_.pair_dim));

  const PairBias bias{row_bias_->forward(pair.Normed(*row_bias_norm_), pair.held()),
                      pair.held().Resized(-1, options_.msa_heads)};
  msa.Add(SharedDropout(row_attention_->forward(msa.Normed(*row_norm_), rows, masks.msa, bias),
                        kRowDim, is_training() ? options_.msa_dropout : 0,
                        batch.KeyFor(path_ + ".msa_att_row"), batch.BoxOf(rows)));
  msa.MoveTo(columns);
  const auto attend = [&](const auto& layer) {
    msa.Add(layer->forward(msa.Normed(*column_norm_), columns, masks.msa));
  };
  global_attention_ ? attend(global_attention_) : attend(column_attention_);
  const LayerNorm& norm = msa_transition_->norm();
  msa.Add(msa_transition_->AfterNorm(msa.Normed(norm, norm.Gives(columns)), columns, masks.msa));
  const at::Tensor normed = msa.Normed(outer_product_->norm());

  // The MSA's all-to-all back to row sharding overlaps the update of the pair representation.
  const auto axial_only = [&](const Sharding& held) {
    return held.With(layout_.tensor, Placement::Replicated());
  };
  Pending turning = layout_.axial.StartColToRow(
      Redistribute(msa.Sum(), columns, axial_only(columns)), masks.msa.size(kColumnDim));
  pair.Add(outer_product_->AfterNorm(normed, columns, masks.msa));
  pair_stack_->Update(pair, masks.pair, batch);
  const at::Tensor updated = pair.Sum();
  return {Redistribute(turning.Wait(), axial_only(rows), rows), updated};
}

double EvoformerBlock::MultiplyAdds(int64_t sequences, int64_t residues) const {
  const EvoformerOptions& o = options_;
  const int64_t width = o.msa_heads * o.msa_head_dim;
  const int64_t outer = o.outer_product_dim * o.outer_product_dim;
  const int64_t in_column = global_attention_ ? 2 * o.msa_dim * (width + o.msa_head_dim) + 2 * width
                                              : 5 * o.msa_dim * width + 2 * width * sequences;
  const int64_t for_msa_entry =
      in_column + 2 * width * residues +
      o.msa_dim * (5 * width + 2 * o.transition_factor * o.msa_dim + 2 * o.outer_product_dim);
  const int64_t for_pair_entry = o.pair_dim * (o.msa_heads + outer) + outer * sequences;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  return real(sequences * residues) * real(for_msa_entry) +
         real(residues * residues) * real(for_pair_entry) + PairStackOf(o).MultiplyAdds(residues);
}

Stage StageOf(const std::shared_ptr<EvoformerBlock>& block,
              const std::function<MsaAndPair(const MicroBatch&)>& masks_of) {
  const auto run = [block, masks_of](const std::vector<at::Tensor>& x, const MicroBatch& batch) {
    const auto [msa, pair] = block->forward({x[0], x[1]}, masks_of(batch), batch);
    Stage::Output output{x};
    output.activations[0] = msa;
    output.activations[1] = pair;
    return output;
  };
  return {block->path(), block->parameters(), run, /*is_block=*/true};
}

}  // namespace tessera
