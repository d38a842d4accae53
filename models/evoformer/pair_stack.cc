#include "models/evoformer/pair_stack.h"

#include <ATen/ATen.h>

#include <tuple>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"
#include "models/layers/shared_dropout.h"

namespace tessera {

Sharding GridResidual::ByColumns() const {
  return held_.Unsplit(kRowDim, Placement::Split(kColumnDim));
}

void GridResidual::Add(const at::Tensor& update) {
  Sum();
  update_ = update;
}

const at::Tensor& GridResidual::Sum() {
  if (update_.defined()) x_ = x_ + std::exchange(update_, {});
  return x_;
}

at::Tensor GridResidual::Normed(const LayerNorm& norm, const std::optional<Sharding>& to) {
  at::Tensor normed;
  std::tie(x_, normed) = norm.OfSum(x_, std::exchange(update_, {}), held_, to.value_or(held_));
  return normed;
}

void GridResidual::MoveTo(const Sharding& to) {
  if (held_.NumParts() > 1) x_ = Redistribute(Sum(), held_, to);
  held_ = to;
}

double PairStackOptions::MultiplyAdds(int64_t residues) const {
  const auto& [dim, heads, head_dim] = attention;
  const int64_t width = heads * head_dim;
  const int64_t for_entry =
      2 * dim * (5 * multiplication_dim + dim + 5 * width + heads + transition_factor * dim) +
      2 * residues * (multiplication_dim + 2 * width);
  return static_cast<double>(residues * residues) * static_cast<double>(for_entry);
}

PairStack::PairStack(std::string path, const PairStackOptions& options, const ModelLayout& layout)
    : path_(std::move(path)), options_(options) {
  const int64_t dim = options.attention.dim;
  const auto multiplication = [&](const char* name, AxialAttention::Within through) {
    return register_module(name, std::make_shared<TriangleMultiplication>(
                                     through, dim, options.multiplication_dim, layout.kernels));
  };
  const auto attention = [&](const char* name, AxialAttention::Within through) {
    return register_module(name, std::make_shared<TriangleAttention>(
                                     through, options.attention, layout.tensor, layout.kernels));
  };
  outgoing_ = multiplication("tri_mul_out", AxialAttention::kRows);
  incoming_ = multiplication("tri_mul_in", AxialAttention::kColumns);
  starting_ = attention("tri_att_start", AxialAttention::kRows);
  ending_ = attention("tri_att_end", AxialAttention::kColumns);
  transition_ = register_module("pair_transition",
                                std::make_shared<Transition>(dim, options.transition_factor * dim,
                                                             layout.tensor, layout.kernels));
}

void PairStack::Update(GridResidual& pair, const at::Tensor& mask, const MicroBatch& batch) const {
  const Sharding rows = pair.held();
  const Sharding columns = pair.ByColumns();
  const auto add = [&](const auto& layer, int64_t shared_dim, const char* site) {
    pair.Add(SharedDropout(layer->AfterNorm(pair.Normed(layer->norm()), pair.held(), mask),
                           shared_dim, is_training() ? options_.dropout : 0,
                           batch.KeyFor(path_ + "." + site), batch.BoxOf(pair.held())));
  };
  const auto multiply = [&] {
    add(outgoing_, kRowDim, "tri_mul_out");
    pair.MoveTo(columns);
    add(incoming_, kRowDim, "tri_mul_in");
  };
  const auto attend = [&] {
    add(starting_, kRowDim, "tri_att_start");
    pair.MoveTo(columns);
    add(ending_, kColumnDim, "tri_att_end");
  };
  options_.attends_first ? attend() : multiply();
  pair.MoveTo(rows);
  options_.attends_first ? multiply() : attend();
  const LayerNorm& norm = transition_->norm();
  pair.Add(transition_->AfterNorm(pair.Normed(norm, norm.Gives(columns)), columns, mask));
  pair.MoveTo(rows);
}

}  // namespace tessera
