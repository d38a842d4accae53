#include "models/layers/outer_product_mean.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <vector>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

constexpr double kCountEpsilon = 1e-3;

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

  // No stride can bring a pair's channels together for the next matmul, so this copies them.
  const int64_t width = left.size(3);
  const at::Tensor products = ops::BatchedMatmul(left.flatten(2).mT(), right.flatten(2), kernels_)
                                  .view({left.size(0) * left.size(2), width, right.size(2), width});
  const at::Tensor sums = ops::Transpose(products, kernels_)
                              .view({left.size(0), left.size(2), right.size(2), width * width});
  const at::TensorOptions wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
  const at::Tensor counts =
      own_mask.to(wide).squeeze(-1).mT().bmm(grid::LocalMask(mask, gathered, wide).squeeze(-1));
  return output_->forward(sums, held) *
         (counts + kCountEpsilon).reciprocal().unsqueeze(-1).to(x.dtype());
}

}  // namespace tessera
