#include "models/layers/rotary.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <numbers>

namespace tessera {

RotaryEmbedding::Tables RotaryEmbedding::Tables::At(const at::Tensor& positions) const {
  return {at::embedding(cos, positions), at::embedding(sin, positions)};
}

RotaryEmbedding::RotaryEmbedding(int64_t head_dim, double theta, const RopeScaling& scaling)
    : frequencies_(at::pow(theta, -at::arange(0, head_dim, 2, at::kDouble) / head_dim)) {
  if (scaling.kind == RopeScaling::Kind::kLinear) frequencies_ /= scaling.factor;
  if (scaling.kind == RopeScaling::Kind::kLlama3) {
    const at::Tensor turns = frequencies_ * scaling.original_length / (2 * std::numbers::pi);
    const at::Tensor kept =
        ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor))
            .clamp(0, 1);
    frequencies_ *= kept + (1 - kept) / scaling.factor;
  }
}

const RotaryEmbedding::Tables& RotaryEmbedding::For(int64_t length,
                                                    const at::TensorOptions& options) {
  const at::ScalarType dtype = at::toOpMathType(options.dtype().toScalarType());
  const at::Tensor& kept = tables_.cos;
  if (!kept.defined() || kept.size(0) != length || kept.dtype() != dtype ||
      kept.device() != options.device()) {
    const at::Tensor angles = at::outer(at::arange(length, at::kDouble), frequencies_);
    tables_ = {angles.cos().to(options.device(), dtype), angles.sin().to(options.device(), dtype)};
  }
  return tables_;
}

}  // namespace tessera
