#include "models/layers/rotary.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

namespace tessera {
namespace {

using Kind = RopeScaling::Kind;

// For each frequency, the share that YaRN leaves unscaled.
at::Tensor KeptByYarn(const RopeScaling& yarn, int64_t rope_dim, double theta) {
  const auto width = static_cast<double>(rope_dim);
  const auto index_with = [&](double turns) {
    return width *
           std::log(static_cast<double>(yarn.original_length) / (2 * std::numbers::pi * turns)) /
           (2 * std::log(theta));
  };
  const double fast = index_with(yarn.beta_fast);
  const double slow = index_with(yarn.beta_slow);
  const double low = std::max(yarn.round_range ? std::floor(fast) : fast, 0.0);
  const double high = std::min(yarn.round_range ? std::ceil(slow) : slow, width - 1);
  return 1 - ((at::arange(rope_dim / 2, at::kDouble) - low) / (high == low ? 1e-3 : high - low))
                 .clamp(0, 1);
}

}  // namespace

double RopeScaling::Magnitude() const {
  if (attention_factor) return *attention_factor;
  const double stretch = std::log(std::max(factor, 1.0));
  if (kind == Kind::kYarn) return 0.1 * stretch + 1;
  if (kind != Kind::kLongRope || stretch == 0) return 1;
  return std::sqrt(1 + stretch / std::log(static_cast<double>(original_length)));
}

RotaryEmbedding::Tables RotaryEmbedding::Tables::At(const at::Tensor& positions) const {
  return {at::embedding(cos, positions), at::embedding(sin, positions)};
}

RotaryEmbedding::RotaryEmbedding(int64_t rope_dim, double theta, RopeScaling scaling)
    : scaling_(rope_dim > 0 ? std::move(scaling) : RopeScaling()),
      frequencies_(at::pow(theta, -at::arange(0, rope_dim, 2, at::kDouble) / rope_dim)) {
  const auto blend = [&](const at::Tensor& kept) {
    frequencies_ *= kept + (1 - kept) / scaling_.factor;
  };
  if (scaling_.kind == Kind::kLinear) frequencies_ /= scaling_.factor;
  if (scaling_.kind == Kind::kYarn) blend(KeptByYarn(scaling_, rope_dim, theta));
  if (scaling_.kind == Kind::kLlama3) {
    const at::Tensor turns = frequencies_ * scaling_.original_length / (2 * std::numbers::pi);
    blend(((turns - scaling_.low_freq_factor) /
           (scaling_.high_freq_factor - scaling_.low_freq_factor))
              .clamp(0, 1));
  }
}

bool RotaryEmbedding::IsLong(int64_t length) const {
  return scaling_.kind == Kind::kLongRope && length > scaling_.original_length;
}

const RotaryEmbedding::Tables& RotaryEmbedding::Cached(int64_t length, bool is_long,
                                                       const at::TensorOptions& options,
                                                       Tables& cache) const {
  const at::ScalarType dtype = at::toOpMathType(options.dtype().toScalarType());
  const at::Tensor& kept = cache.cos;
  if (kept.defined() && kept.size(0) == length && kept.dtype() == dtype &&
      kept.device() == options.device()) {
    return cache;
  }
  cache = Compute(0, length, is_long, options);
  return cache;
}

RotaryEmbedding::Tables RotaryEmbedding::Compute(int64_t begin, int64_t end, bool is_long,
                                                 const at::TensorOptions& options) const {
  at::Tensor angles = at::outer(at::arange(begin, end, at::kDouble), frequencies_);
  if (scaling_.kind == Kind::kLongRope) {
    angles /= at::tensor(is_long ? scaling_.long_factors : scaling_.short_factors, at::kDouble);
  }
  const auto table = [&](const at::Tensor& x) {
    return (x * scaling_.Magnitude())
        .to(options.device(), at::toOpMathType(options.dtype().toScalarType()));
  };
  return {table(angles.cos()), table(angles.sin())};
}

RotaryEmbedding::Tables RotaryEmbedding::ForLast(int64_t length,
                                                 const at::TensorOptions& options) const {
  return Compute(length - 1, length, IsLong(length), options);
}

int64_t RotaryEmbedding::SameUpTo(int64_t length) const {
  return scaling_.kind == Kind::kLongRope && !IsLong(length) ? scaling_.original_length
                                                             : std::numeric_limits<int64_t>::max();
}

const RotaryEmbedding::Tables& RotaryEmbedding::For(int64_t length,
                                                    const at::TensorOptions& options) {
  return Cached(length, IsLong(length), options, tables_);
}

RotaryEmbedding::Tables RotaryEmbedding::ForPacked(const at::Tensor& positions,
                                                   const at::TensorOptions& options) {
  const int64_t length = positions.size(1);
  Tables tables = For(length, options).At(positions);
  if (!IsLong(length)) return tables;
  // A document is long if the token at this offset from its start still belongs to it.
  const int64_t limit = scaling_.original_length;
  const at::Tensor probes = at::arange(length, positions.options()) - positions + limit;
  const at::Tensor is_long =
      (positions.gather(1, probes.clamp(0, length - 1)).eq(limit) & probes.lt(length)).unsqueeze(2);
  const Tables other = Cached(length, /*is_long=*/false, options, short_tables_).At(positions);
  return {at::where(is_long, tables.cos, other.cos), at::where(is_long, tables.sin, other.sin)};
}

}  // namespace tessera
