#include "models/evoformer/block.h"

#include <ATen/ATen.h>

#include <utility>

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

Sharding ByColumns(const Sharding& by_rows) {
  return by_rows.Unsplit(kRowDim, Placement::Split(kColumnDim));
}

}  // namespace

Sharding HeldByRows(const ModelLayout& layout, const at::Tensor& mask, int64_t channels) {
  return layout.axial.ByRows({mask.size(0), mask.size(1), mask.size(2), channels})
      .WithAxis(layout.tensor,
                layout.sequence_parallel ? Placement::Split(kRowDim) : Placement::Replicated());
}

EvoformerBlock::EvoformerBlock(std::string path, const EvoformerOptions& options,
                               const ModelLayout& layout)
    : path_(std::move(path)), options_(options), layout_(layout) {
  const Group& tensor = layout.tensor;
  const Kernels kernels = layout.kernels;
  const int64_t msa = options.msa_dim;
  const int64_t pair = options.pair_dim;
  const AxialAttentionSizes msa_heads{msa, options.msa_heads, options.msa_head_dim};
  const AxialAttentionSizes pair_heads{pair, options.pair_heads, options.pair_head_dim};

  Module& row = *Add<Module>(*this, "msa_att_row");
  row_norm_ = Add<LayerNorm>(row, "layer_norm_m", msa, kernels);
  row_bias_norm_ = Add<LayerNorm>(row, "layer_norm_z", pair, kernels);
  row_bias_ = Add<Linear>(row, "linear_z", pair, options.msa_heads,
                          grid::ProjectionOptions(pair, kernels, /*bias=*/false));
  row_attention_ = Add<AxialAttention>(row, "mha", kRows, msa_heads, tensor, kernels);
  Module& column = *Add<Module>(*Add<Module>(*this, "msa_att_col"), "_msa_att");
  column_norm_ = Add<LayerNorm>(column, "layer_norm_m", msa, kernels);
  column_attention_ = Add<AxialAttention>(column, "mha", kColumns, msa_heads, tensor, kernels);
  msa_transition_ = Add<Transition>(*this, "msa_transition", msa, options.transition_factor * msa,
                                    tensor, kernels);
  outer_product_ = Add<OuterProductMean>(*this, "outer_product_mean", msa,
                                         options.outer_product_dim, pair, kernels);

  Module& stack = *Add<Module>(*this, "pair_stack");
  outgoing_ = Add<TriangleMultiplication>(stack, "tri_mul_out", kRows, pair,
                                          options.multiplication_dim, kernels);
  incoming_ = Add<TriangleMultiplication>(stack, "tri_mul_in", kColumns, pair,
                                          options.multiplication_dim, kernels);
  starting_ = Add<TriangleAttention>(stack, "tri_att_start", kRows, pair_heads, tensor, kernels);
  ending_ = Add<TriangleAttention>(stack, "tri_att_end", kColumns, pair_heads, tensor, kernels);
  pair_transition_ = Add<Transition>(stack, "pair_transition", pair,
                                     options.transition_factor * pair, tensor, kernels);
}

MsaAndPair EvoformerBlock::forward(MsaAndPair x, const MsaAndPair& masks,
                                   const MicroBatch& batch) const {
  auto& [msa, pair] = x;
  const Sharding rows = HeldByRows(layout_, masks.msa, options_.msa_dim);
  const Sharding columns = ByColumns(rows);
  const Sharding pair_rows = HeldByRows(layout_, masks.pair, options_.pair_dim);

  const PairBias bias{row_bias_->forward(row_bias_norm_->forward(pair, pair_rows), pair_rows),
                      pair_rows.Resized(-1, options_.msa_heads)};
  msa = msa + Drop(row_attention_->forward(row_norm_->forward(msa, rows), rows, masks.msa, bias),
                   rows, kRowDim, options_.msa_dropout, "msa_att_row", batch);
  msa = Redistribute(msa, rows, columns);
  msa = msa + column_attention_->forward(column_norm_->forward(msa, columns), columns, masks.msa);
  msa = msa + msa_transition_->forward(msa, columns, masks.msa);

  // The alignment turns back to rows while the pair is updated.
  const auto axial_only = [&](const Sharding& held) {
    return held.With(layout_.tensor, Placement::Replicated());
  };
  Pending turning = layout_.axial.StartColToRow(Redistribute(msa, columns, axial_only(columns)),
                                                masks.msa.size(kColumnDim));
  pair = UpdatePair(pair + outer_product_->forward(msa, columns, masks.msa), masks.pair, batch);
  msa = Redistribute(turning.Wait(), axial_only(rows), rows);
  return x;
}

at::Tensor EvoformerBlock::UpdatePair(at::Tensor pair, const at::Tensor& mask,
                                      const MicroBatch& batch) const {
  const Sharding rows = HeldByRows(layout_, mask, options_.pair_dim);
  const Sharding columns = ByColumns(rows);
  const auto add = [&](const auto& layer, const Sharding& held, int64_t shared_dim,
                       const char* site) {
    return pair + Drop(layer->forward(pair, held, mask), held, shared_dim, options_.pair_dropout,
                       site, batch);
  };
  pair = Redistribute(add(outgoing_, rows, kRowDim, "tri_mul_out"), rows, columns);
  pair = Redistribute(add(incoming_, columns, kRowDim, "tri_mul_in"), columns, rows);
  pair = Redistribute(add(starting_, rows, kRowDim, "tri_att_start"), rows, columns);
  pair = add(ending_, columns, kColumnDim, "tri_att_end");
  return Redistribute(pair + pair_transition_->forward(pair, columns, mask), columns, rows);
}

at::Tensor EvoformerBlock::Drop(const at::Tensor& update, const Sharding& held, int64_t shared_dim,
                                double probability, const char* site,
                                const MicroBatch& batch) const {
  return SharedDropout(update, shared_dim, is_training() ? probability : 0,
                       batch.KeyFor(path_ + "." + site), batch.BoxOf(held));
}

}  // namespace tessera
