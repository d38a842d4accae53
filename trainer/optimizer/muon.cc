#include "trainer/optimizer/muon.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>

#include "autograd/ops/ops.h"
#include "trainer/optimizer/held_parameter.h"
#include "trainer/optimizer/whole_matrices.h"

namespace tessera {

at::Tensor Orthogonalize(const at::Tensor& matrices, int64_t steps, Kernels kernels) {
  // Keller Jordan's coefficients of the singular values' first, third and fifth powers.
  constexpr double kFirst = 3.4445;
  constexpr double kThird = -4.7750;
  constexpr double kFifth = 2.0315;
  constexpr double kEpsilon = 1e-7;
  const at::Tensor norms = at::linalg_vector_norm(matrices, 2, {1, 2}, /*keepdim=*/true,
                                                  at::toOpMathType(matrices.scalar_type()));
  at::Tensor x = matrices / norms.clamp_min(kEpsilon).to(matrices.dtype());
  const auto times = [kernels](const at::Tensor& a, const at::Tensor& b) {
    return ops::BatchedMatmul(a, b, kernels);
  };
  const bool is_tall = x.size(1) > x.size(2);  // The Gram matrix is that of the shorter side.
  for (int64_t i = 0; i < steps; ++i) {
    const at::Tensor gram = is_tall ? times(x.mT(), x) : times(x, x.mT());
    const at::Tensor polynomial = times(gram, gram).mul_(kFifth).add_(gram, kThird);
    polynomial.diagonal(0, 1, 2).add_(kFirst);
    x = is_tall ? times(x, polynomial) : times(polynomial, x);
  }
  return x;
}

void Muon::Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) {
  const ops::MuonStep own{step.learning_rate, step.weight_decay,   options_.momentum,
                          options_.nesterov,  step.gradient_scale, step.skip};
  const at::TensorOptions options = at::device(options_.device).dtype(options_.dtype);
  const WholeMatrixMap map{
      .read = [&](size_t i) { return UpdateMomentum(own, step.number, updates[i]).to(options); },
      .compute =
          [&](const at::Tensor& matrices) {
            return Orthogonalize(matrices, options_.newton_schulz_steps, options_.kernels);
          },
      .write =
          [&](size_t i, const at::Tensor& direction) {
            const at::Tensor& weight = updates[i].weight;
            ops::Descend(own, direction.view(weight.sizes()).to(weight.device()),
                         ScaleFor(updates[i].held->parameter.sharding.whole_shape()), weight,
                         updates[i].rounded, options_.kernels);
          },
      .options = options,
      // A CPU gains nothing from a batch that leaves its cache.
      .batch_elements = options_.device.is_cpu() ? 1 << 19 : 1 << 25};
  std::vector<const HeldParameter*> matrices;
  matrices.reserve(updates.size());
  for (const ParameterUpdate& update : updates) matrices.push_back(update.held);
  map.Run(matrices);
}

// Returns the direction to orthogonalize.
at::Tensor Muon::UpdateMomentum(const ops::MuonStep& step, int64_t number,
                                const ParameterUpdate& update) const {
  const at::Tensor momentum = update.state[0].to(update.weight.dtype());
  const at::Tensor gradient =
      update.gradient.defined() ? update.gradient : at::zeros_like(momentum);
  at::Tensor direction =
      ops::UpdateMomentum(step, gradient, momentum, options_.dtype, options_.kernels);
  if (!momentum.is_same(update.state[0])) {
    update.state[0].copy_(
        update.held->RoundState(momentum, StateNames()[0], number, {0, momentum.numel()}));
  }
  return direction;
}

double Muon::ScaleFor(const std::vector<int64_t>& shape) const {
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(shape[1]);
  return options_.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                : std::sqrt(std::max(1.0, rows / columns));
}

}  // namespace tessera
