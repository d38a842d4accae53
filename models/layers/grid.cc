#include "models/layers/grid.h"

#include <ATen/ATen.h>

#include <cmath>

#include "autograd/collectives.h"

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

at::Tensor OwnRows(const at::Tensor& x, const Sharding& held) {
  const Range rows = held.LocalBox().ranges[kRowDim];
  return x.slice(kRowDim, rows.begin, rows.end);
}

at::Tensor SumOverShards(at::Tensor own, const Sharding& held) {
  for (const auto& [group, placement] : held.axes()) {
    if (placement.is_split()) own = Reduce(own, group);
  }
  return own;
}

at::Tensor PairMask(const at::Tensor& mask) {
  return mask.unsqueeze(kColumnDim) & mask.unsqueeze(kRowDim);
}

at::Tensor KeyBias(const at::Tensor& mask) {
  // Finite, so that a line whose keys are all masked does not produce NaN.
  constexpr double kMaskedLogit = -1e9;
  return at::rsub(mask, kMaskedLogit, kMaskedLogit);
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
