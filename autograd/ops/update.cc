#include "autograd/ops/update.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "autograd/ops/dispatch.h"
#include "autograd/ops/kernels/adamw.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

bool UsesFloatKernel(Kernels kernels, const at::Tensor& x) {
  return UsesKernel(kernels, x) && x.scalar_type() == at::kFloat && x.is_contiguous();
}

}  // namespace

at::Tensor SumOfSquares(const at::Tensor& x, Kernels kernels) {
  if (!UsesFloatKernel(kernels, x)) return Widened(x.detach()).square().sum().to(at::kDouble);
  // Fixed blocks are summed in float32 and their sums in float64, whatever the thread count.
  constexpr int64_t kBlock = 4096;
  const at::Tensor sums = at::empty({CeilDiv(x.numel(), kBlock)}, at::kDouble);
  const float* const values = At<float>(x);
  auto* const results = At<double>(sums);
  ForRows(sums.numel(), kBlock, [&](Range blocks) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const int64_t begin = block * kBlock;
      results[block] = kernels::SumOfSquares(values + begin, std::min(kBlock, x.numel() - begin));
    }
  });
  return sums.sum();
}

void AdamWUpdate(const AdamWStep& step, const at::Tensor& weight, const at::Tensor& gradient,
                 const at::Tensor& mean, const at::Tensor& mean_square, Kernels kernels) {
  for (const at::Tensor& other : {gradient, mean, mean_square}) {
    TORCH_CHECK(other.sizes() == weight.sizes(), "AdamW cannot update shape ", weight.sizes(),
                " with shape ", other.sizes());
  }
  const at::NoGradGuard no_grad;
  const double shrink = 1 - step.learning_rate * step.weight_decay;
  const double step_size = step.learning_rate / (1 - std::pow(step.beta1, step.number));
  const double root_correction = 1 / std::sqrt(1 - std::pow(step.beta2, step.number));
  if (!UsesFloatKernel(kernels, weight)) {
    const at::Tensor scaled = gradient * step.gradient_scale;
    mean.lerp_(scaled, 1 - step.beta1);
    mean_square.mul_(step.beta2).addcmul_(scaled, scaled, 1 - step.beta2);
    const at::Tensor divisor = mean_square.sqrt().mul_(root_correction).add_(step.epsilon);
    weight.mul_(shrink).addcdiv_(mean, divisor, -step_size);
    return;
  }
  const kernels::AdamWFactors factors{.gradient_scale = static_cast<float>(step.gradient_scale),
                                      .mean_rate = static_cast<float>(1 - step.beta1),
                                      .square_rate = static_cast<float>(1 - step.beta2),
                                      .root_correction = static_cast<float>(root_correction),
                                      .epsilon = static_cast<float>(step.epsilon),
                                      .shrink = static_cast<float>(shrink),
                                      .step_size = static_cast<float>(step_size)};
  const at::Tensor dense = Dense(gradient);
  ForRows(weight.numel(), 1, [&](Range part) {
    const int64_t i = part.begin;
    kernels::AdamW(factors, At<float>(dense, i), part.size(), At<float>(weight, i),
                   At<float>(mean, i), At<float>(mean_square, i));
  });
  weight.unsafeGetTensorImpl()->bump_version();
}

}  // namespace tessera::ops
