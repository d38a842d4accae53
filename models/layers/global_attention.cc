#include "models/layers/global_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <vector>

#include "models/layers/grid.h"

namespace tessera {

GlobalAttention::GlobalAttention(AxialAttentionSizes sizes, Kernels kernels)
    : sizes_(sizes), kernels_(kernels) {
  const int64_t width = sizes.heads * sizes.head_dim;
  const auto project = [&](const char* name, int64_t out, bool bias) {
    return register_module(
        name, std::make_shared<Linear>(sizes.dim, out,
                                       grid::ProjectionOptions(sizes.dim, kernels, bias)));
  };
  query_ = project("linear_q", width, false);
  key_ = project("linear_k", sizes.head_dim, false);
  value_ = project("linear_v", sizes.head_dim, false);
  gate_ = project("linear_g", width, true);
  output_ = register_module(
      "linear_o", std::make_shared<Linear>(width, sizes.dim, grid::OutputOptions(width, kernels)));
}

at::Tensor GlobalAttention::forward(const at::Tensor& x, const Sharding& held,
                                    const at::Tensor& mask) const {
  grid::CheckWholeAlong(kRowDim, x, held, "Global attention");
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  const auto by_column = [](const at::Tensor& grid) { return grid.transpose(kRowDim, kColumnDim); };
  // [batch, columns, 1, rows]
  const at::Tensor rows = by_column(grid::LocalMask(mask, held, x.options().dtype(wide))).mT();
  const at::Tensor shares = (rows / rows.sum(-1, /*keepdim=*/true).clamp_min(1)).to(x.dtype());
  const at::Tensor mean = ops::BatchedMatmul(shares, by_column(x), kernels_).squeeze(2);
  const at::Tensor queries =
      query_->forward(mean, held).unflatten(-1, {sizes_.heads, sizes_.head_dim});

  const std::vector<at::Tensor> projected =
      Linear::Together({key_.get(), value_.get(), gate_.get()}, x, held);
  const at::Tensor logits =  // [batch, columns, heads, rows]
      ops::BatchedMatmul(queries, by_column(projected[0]).mT(), kernels_).to(wide);
  const at::Tensor probabilities =
      grid::KeyBias(rows).add(logits, 1 / std::sqrt(sizes_.head_dim)).softmax(-1).to(x.dtype());
  const at::Tensor mixed = ops::BatchedMatmul(probabilities, by_column(projected[1]), kernels_);
  return output_->forward(projected[2].sigmoid() * mixed.flatten(2).unsqueeze(kRowDim), held);
}

}  // namespace tessera
