#include "models/layers/outer_product_mean.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <vector>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

constexpr double kCountEpsilon = 1e-3;
constexpr int64_t kMaxProducts = int64_t{1} << 26;

// Returns [batch, I, J, hidden * hidden], from [batch, S, I, hidden] and [batch, S, J, hidden].
at::Tensor SumOfProducts(const at::Tensor& left, const at::Tensor& right, Kernels kernels) {
  // No stride can bring a pair's channels together for the next matmul, so this copies them.
  const int64_t width = left.size(3);
  const at::Tensor products = ops::BatchedMatmul(left.flatten(2).mT(), right.flatten(2), kernels)
                                  .view({left.size(0) * left.size(2), width, right.size(2), width});
  return ops::Transpose(products, kernels)
      .view({left.size(0), left.size(2), right.size(2), width * width});
}

}  // namespace

OuterProductMean::OuterProductMean(int64_t msa_dim, int64_t hidden_dim, int64_t pair_dim,
                                   Kernels kernels)
    : kernels_(kernels),
      norm_(register_module("layer_norm", std::make_shared<LayerNorm>(msa_dim, kernels))),
      left_(register_module("linear_1",
                            std::make_shared<Linear>(msa_dim, hidden_dim,
                                                     grid::ProjectionOptions(msa_dim, kernels)))),
      right_(register_module("linear_2",
                             std::make_shared<Linear>(msa_dim, hidden_dim,
                                                      grid::ProjectionOptions(msa_dim, kernels)))),
      output_(register_module(
          "linear_out",
          std::make_shared<Linear>(hidden_dim * hidden_dim, pair_dim,
                                   grid::OutputOptions(hidden_dim * hidden_dim, kernels)))) {}

at::Tensor OuterProductMean::forward(const at::Tensor& msa, const Sharding& held,
                                     const at::Tensor& mask) const {
  return AfterNorm(norm_->forward(msa, held), held, mask);
}

at::Tensor OuterProductMean::AfterNorm(const at::Tensor& x, const Sharding& held,
                                       const at::Tensor& mask) const {
  grid::CheckWholeAlong(kRowDim, x, held, "The outer product mean");
  const at::Tensor own_mask = grid::LocalMask(mask, held, x.options());
  const std::vector<at::Tensor> both = Linear::Together({left_.get(), right_.get()}, x, held);
  const at::Tensor left = both[0] * own_mask;  // [batch, S, I / ranks, hidden]
  const Sharding hidden = held.Resized(-1, left.size(-1));
  const Sharding gathered = hidden.Unsplit(kColumnDim, Placement::Copied());
  const at::Tensor right = Redistribute(both[1] * own_mask, hidden, gathered);

  // The products are many times the size of the pair representation, so inference forms them for
  // some rows at a time. fp8 cannot, as its scales are those of whole tensors.
  const int64_t per_row = left.size(0) * right.size(2) * left.size(3) * left.size(3);
  const bool is_inference = !is_training() && !at::GradMode::is_enabled() && !output_->uses_fp8();
  std::vector<at::Tensor> parts = {left};
  if (is_inference && per_row * left.size(2) > kMaxProducts) {
    parts = left.split(CeilDiv(kMaxProducts, per_row), 2);
  }
  for (at::Tensor& part : parts)
    part = output_->forward(SumOfProducts(part, right, kernels_), held);
  const at::TensorOptions wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
  const at::Tensor counts =
      own_mask.to(wide).squeeze(-1).mT().bmm(grid::LocalMask(mask, gathered, wide).squeeze(-1));
  return (parts.size() == 1 ? parts[0] : at::cat(parts, kRowDim)) *
         (counts + kCountEpsilon).reciprocal().unsqueeze(-1).to(x.dtype());
}

}  // namespace tessera
