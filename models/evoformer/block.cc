#include "models/evoformer/block.h"

#include <ATen/ATen.h>

#include <optional>
#include <tuple>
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

// A residual stream that defers adding each update, so that the next norm can fuse the addition.
class EvoformerBlock::Residual {
 public:
  Residual(at::Tensor x, Sharding held) : x_(std::move(x)), held_(std::move(held)) {}

  const Sharding& held() const { return held_; }

  void Add(const at::Tensor& update) {
    Sum();
    update_ = update;
  }

  const at::Tensor& Sum() {
    if (update_.defined()) x_ = x_ + std::exchange(update_, {});
    return x_;
  }

  // Returns the norm of the stream, sharded as the stream is, or as `to`.
  at::Tensor Normed(const LayerNorm& norm, const std::optional<Sharding>& to = {}) {
    at::Tensor normed;
    std::tie(x_, normed) = norm.OfSum(x_, std::exchange(update_, {}), held_, to.value_or(held_));
    return normed;
  }

  void MoveTo(const Sharding& to) {
    if (held_.NumParts() > 1) x_ = Redistribute(Sum(), held_, to);
    held_ = to;
  }

 private:
  at::Tensor x_;
  at::Tensor update_;
  Sharding held_;
};

Sharding ShardedByRows(const ModelLayout& layout, const at::Tensor& mask, int64_t channels) {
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
  const SummedTogether in_one_call(parameters(), layout_.axial.group());
  const Sharding rows = ShardedByRows(layout_, masks.msa, options_.msa_dim);
  const Sharding columns = ByColumns(rows);
  Residual msa(std::move(x.msa), rows);
  Residual pair(std::move(x.pair), ShardedByRows(layout_, masks.pair, options_.pair_dim));

  const PairBias bias{row_bias_->forward(pair.Normed(*row_bias_norm_), pair.held()),
                      pair.held().Resized(-1, options_.msa_heads)};
  msa.Add(Drop(row_attention_->forward(msa.Normed(*row_norm_), rows, masks.msa, bias), rows,
               kRowDim, options_.msa_dropout, "msa_att_row", batch));
  msa.MoveTo(columns);
  msa.Add(column_attention_->forward(msa.Normed(*column_norm_), columns, masks.msa));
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
  UpdatePair(pair, masks.pair, batch);
  const at::Tensor updated = pair.Sum();
  return {Redistribute(turning.Wait(), axial_only(rows), rows), updated};
}

void EvoformerBlock::UpdatePair(Residual& pair, const at::Tensor& mask,
                                const MicroBatch& batch) const {
  const Sharding rows = pair.held();
  const Sharding columns = ByColumns(rows);
  const auto add = [&](const auto& layer, int64_t shared_dim, const char* site) {
    pair.Add(Drop(layer->AfterNorm(pair.Normed(layer->norm()), pair.held(), mask), pair.held(),
                  shared_dim, options_.pair_dropout, site, batch));
  };
  add(outgoing_, kRowDim, "tri_mul_out");
  pair.MoveTo(columns);
  add(incoming_, kRowDim, "tri_mul_in");
  pair.MoveTo(rows);
  add(starting_, kRowDim, "tri_att_start");
  pair.MoveTo(columns);
  add(ending_, kColumnDim, "tri_att_end");
  const LayerNorm& norm = pair_transition_->norm();
  pair.Add(pair_transition_->AfterNorm(pair.Normed(norm, norm.Gives(columns)), columns, mask));
  pair.MoveTo(rows);
}

at::Tensor EvoformerBlock::Drop(const at::Tensor& update, const Sharding& held, int64_t shared_dim,
                                double probability, const char* site,
                                const MicroBatch& batch) const {
  return SharedDropout(update, shared_dim, is_training() ? probability : 0,
                       batch.KeyFor(path_ + "." + site), batch.BoxOf(held));
}

}  // namespace tessera
