#include "models/layers/rotary.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace tessera {

const RotaryEmbedding::Tables& RotaryEmbedding::For(int64_t length,
                                                    const at::TensorOptions& options) {
  const at::ScalarType dtype = at::toOpMathType(options.dtype().toScalarType());
  const at::Tensor& kept = tables_.cos;
  if (!kept.defined() || kept.size(0) != length || kept.dtype() != dtype ||
      kept.device() != options.device()) {
    const at::Tensor frequencies =
        at::pow(theta_, -at::arange(0, head_dim_, 2, at::kDouble) / head_dim_);
    const at::Tensor angles = at::outer(at::arange(length, at::kDouble), frequencies);
    tables_ = {angles.cos().to(options.device(), dtype), angles.sin().to(options.device(), dtype)};
  }
  return tables_;
}

}  // namespace tessera
