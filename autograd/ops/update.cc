#include "autograd/ops/update.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>

#include "autograd/cuda/launch.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernels/adamw.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

bool HasFastForm(Kernels kernels, const at::Tensor& x) {
  return kernels == Kernels::kFast && (x.is_cpu() || x.is_cuda() || StandsIn(x)) &&
         x.scalar_type() == at::kFloat && x.is_contiguous() && x.numel() > 0;
}

at::Tensor SumOfSquaresOnCpu(const at::Tensor& x) {
  if (Simulation::Skips({x})) return at::empty({}, x.options().dtype(at::kDouble));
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

double Shrink(const AdamWStep& step) { return 1 - step.learning_rate * step.weight_decay; }
double StepSize(const AdamWStep& step) {
  return step.learning_rate / (1 - std::pow(step.beta1, step.number));
}
double RootCorrection(const AdamWStep& step) {
  return 1 / std::sqrt(1 - std::pow(step.beta2, step.number));
}

void AdamWTwin(const AdamWStep& step, const AdamWTensors& tensors, size_t i) {
  const at::Tensor scaled = Widened(tensors.gradients[i]) * step.gradient_scale;
  const at::Tensor mean = tensors.means[i].lerp(scaled, 1 - step.beta1);
  const at::Tensor mean_square =
      (tensors.mean_squares[i] * step.beta2).addcmul_(scaled, scaled, 1 - step.beta2);
  const at::Tensor divisor = mean_square.sqrt().mul_(RootCorrection(step)).add_(step.epsilon);
  const auto commit = [&](const at::Tensor& old, const at::Tensor& next) {
    old.copy_(at::where(step.skip, old, next));
  };
  commit(tensors.weights[i],
         (tensors.weights[i] * Shrink(step)).addcdiv_(mean, divisor, -StepSize(step)));
  commit(tensors.means[i], mean);
  commit(tensors.mean_squares[i], mean_square);
}

void AdamWByKernel(const AdamWStep& step, const AdamWTensors& tensors, size_t i) {
  const at::Tensor& weight = tensors.weights[i];
  const at::Tensor& mean = tensors.means[i];
  const at::Tensor& mean_square = tensors.mean_squares[i];
  const at::Tensor gradient = Widened(Dense(tensors.gradients[i]));
  // The weight and both moments are read and written.
  if (Simulation::Skips({gradient}, {.bytes = 6 * Simulation::BytesOf(weight)})) return;
  CheckDevices({weight, gradient, mean, mean_square, step.gradient_scale, step.skip});
  const kernels::AdamWFactors factors{.mean_rate = static_cast<float>(1 - step.beta1),
                                      .square_rate = static_cast<float>(1 - step.beta2),
                                      .root_correction = static_cast<float>(RootCorrection(step)),
                                      .epsilon = static_cast<float>(step.epsilon),
                                      .shrink = static_cast<float>(Shrink(step)),
                                      .step_size = static_cast<float>(StepSize(step))};
  if (weight.is_cuda()) {
    const auto row = [](const at::Tensor& x) {
      return kernels::Matrix::OfFloats(x.view(-1).data_ptr<float>(), 1, x.numel(), x.numel());
    };
    gpu::Launch(
        gpu::AdamW{factors, step.gradient_scale.data_ptr<double>(), step.skip.data_ptr<bool>(),
                   row(gradient), row(weight), row(mean), row(mean_square)},
        weight.device());
  } else if (!step.skip.item<bool>()) {
    const auto scale = step.gradient_scale.item<float>();
    ForRows(weight.numel(), 1, [&](Range part) {
      kernels::AdamW(factors, scale, At<float>(gradient, part.begin), part.size(),
                     At<float>(weight, part.begin), At<float>(mean, part.begin),
                     At<float>(mean_square, part.begin));
    });
  }
  weight.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

at::Tensor SumOfSquares(const std::vector<at::Tensor>& tensors, Kernels kernels) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> sums;
  std::vector<at::Tensor> fused;
  for (const at::Tensor& x : tensors) {
    if (!HasFastForm(kernels, x)) {
      sums.push_back(Widened(x).square().sum().to(at::kDouble));
    } else if (!x.is_cuda()) {
      sums.push_back(SumOfSquaresOnCpu(x));
    } else {
      fused.push_back(x);
    }
  }
  if (!fused.empty()) {
    sums.push_back(at::stack(at::_foreach_norm(fused, 2)).to(at::kDouble).square().sum());
  }
  return at::stack(sums).sum();
}

at::Tensor ClipFactor(const at::Tensor& norm, double max_norm) {
  return (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
}

void AdamWUpdate(const AdamWStep& step, const AdamWTensors& tensors, Kernels kernels) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < tensors.weights.size(); ++i) {
    const at::Tensor& weight = tensors.weights[i];
    for (const at::Tensor& other :
         {tensors.gradients.at(i), tensors.means.at(i), tensors.mean_squares.at(i)}) {
      TORCH_CHECK(other.sizes() == weight.sizes(), "AdamW cannot update shape ", weight.sizes(),
                  " with shape ", other.sizes());
    }
    if (weight.numel() == 0) continue;
    HasFastForm(kernels, weight) ? AdamWByKernel(step, tensors, i) : AdamWTwin(step, tensors, i);
  }
}

}  // namespace tessera::ops
