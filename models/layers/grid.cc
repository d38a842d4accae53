#include "models/layers/grid.h"

#include <ATen/ATen.h>

#include <cmath>

namespace tessera::grid {

void CheckWholeAlong(int64_t dim, const at::Tensor& x, const Sharding& held, const char* layer) {
  TORCH_CHECK(x.dim() == 4, layer, " takes [batch, rows, columns, channels], but got ", x.sizes());
  held.CheckLocal(x);
  TORCH_CHECK(!held.Splits(dim), layer, " needs all ", dim == kRowDim ? "rows" : "columns",
              " on each rank. Split the ", dim == kRowDim ? "columns" : "rows", " instead.");
}

at::Tensor LocalMask(const at::Tensor& mask, const Sharding& held,
                     const at::TensorOptions& options) {
  const Sharding one_channel = held.Resized(-1, 1);
  if (!mask.defined()) return at::ones(one_channel.LocalShape(), options);
  return one_channel.LocalPart(mask.unsqueeze(-1)).to(options);
}

LinearOptions ProjectionOptions(int64_t inputs, Kernels kernels, bool bias) {
  return {bias, 1 / std::sqrt(static_cast<double>(inputs)), kernels};
}

LinearOptions OutputOptions(int64_t inputs, Kernels kernels) {
  LinearOptions options = ProjectionOptions(inputs, kernels);
  options.init_std /= 10;
  return options;
}

}  // namespace tessera::grid
