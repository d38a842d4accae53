#include "autograd/ops/update.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/adamw.h"

namespace tessera::ops {
namespace {

Form FormFor(const at::Tensor& x, Kernels kernels) {
  return x.is_contiguous() ? Choose(Op::kAdamW, kernels, x) : Form::kReference;
}

at::Tensor RoundedOf(const AdamWTensors& tensors, size_t i) {
  return tensors.rounded.empty() ? at::Tensor() : tensors.rounded.at(i);
}

at::Tensor SumOfSquaresOnCpu(const at::Tensor& x) {
  // Fixed blocks are summed in float32 and their sums in float64, whatever the thread count.
  constexpr int64_t kBlock = 4096;
  at::Tensor total = at::empty({}, x.options().dtype(at::kDouble));
  Launch({x}, {}, [&] {
    const at::Tensor sums = at::empty({CeilDiv(x.numel(), kBlock)}, at::kDouble);
    const float* const values = At<float>(x);
    auto* const results = At<double>(sums);
    ForRows(sums.numel(), kBlock, [&](Range blocks) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t begin = block * kBlock;
        results[block] = kernels::SumOfSquares(values + begin, std::min(kBlock, x.numel() - begin));
      }
    });
    total = sums.sum();
  });
  return total;
}

double WeightDecayFactor(const AdamWStep& step) {
  return 1 - step.learning_rate * step.weight_decay;
}
double StepSize(const AdamWStep& step) {
  return step.learning_rate / (1 - std::pow(step.beta1, step.number));
}
double RootCorrection(const AdamWStep& step) {
  return 1 / std::sqrt(1 - std::pow(step.beta2, step.number));
}

void ReferenceAdamW(const AdamWStep& step, const AdamWTensors& tensors, size_t i) {
  const at::Tensor scaled = Widened(tensors.gradients[i]) * step.gradient_scale;
  const at::Tensor mean = tensors.means[i].lerp(scaled, 1 - step.beta1);
  const at::Tensor mean_square =
      (tensors.mean_squares[i] * step.beta2).addcmul_(scaled, scaled, 1 - step.beta2);
  const at::Tensor divisor = mean_square.sqrt().mul_(RootCorrection(step)).add_(step.epsilon);
  const auto commit = [&](const at::Tensor& old, const at::Tensor& next) {
    old.copy_(at::where(step.skip, old, next));
  };
  commit(tensors.weights[i],
         (tensors.weights[i] * WeightDecayFactor(step)).addcdiv_(mean, divisor, -StepSize(step)));
  commit(tensors.means[i], mean);
  commit(tensors.mean_squares[i], mean_square);
}

kernels::AdamWFactors FactorsOf(const AdamWStep& step) {
  return {.mean_rate = static_cast<float>(1 - step.beta1),
          .square_rate = static_cast<float>(1 - step.beta2),
          .root_correction = static_cast<float>(RootCorrection(step)),
          .epsilon = static_cast<float>(step.epsilon),
          .shrink = static_cast<float>(WeightDecayFactor(step)),
          .step_size = static_cast<float>(StepSize(step))};
}

void AdamWOnCpu(const AdamWStep& step, const AdamWTensors& tensors, size_t i) {
  const at::Tensor& weight = tensors.weights[i];
  const at::Tensor& mean = tensors.means[i];
  const at::Tensor& mean_square = tensors.mean_squares[i];
  const at::Tensor gradient = Widened(Dense(tensors.gradients[i]));
  // The weight and both moments are read and written.
  Launch({gradient}, {.bytes = 6 * BytesOf(weight)}, [&] {
    CheckDevices({weight, gradient, mean, mean_square, step.gradient_scale, step.skip});
    if (step.skip.item<bool>()) return;
    const kernels::AdamWFactors factors = FactorsOf(step);
    const auto scale = step.gradient_scale.item<float>();
    ForRows(weight.numel(), 1, [&](Range part) {
      kernels::AdamW(factors, scale, At<float>(gradient, part.begin), part.size(),
                     At<float>(weight, part.begin), At<float>(mean, part.begin),
                     At<float>(mean_square, part.begin));
    });
  });
}

// Batches tensors into multi-tensor launches. Call Flush after the last Add.
class AdamWOnGpu {
 public:
  explicit AdamWOnGpu(const AdamWStep& step) : step_(step) {}

  // `rounded` is in bfloat16, or undefined.
  void Add(const AdamWTensors& tensors, size_t i, const at::Tensor& rounded) {
    const at::Tensor& weight = tensors.weights[i];
    const at::Tensor gradient = Widened(tensors.gradients[i]).contiguous();
    CheckDevices(
        {weight, gradient, tensors.means[i], tensors.mean_squares[i], rounded, step_.skip});
    k_.tensors[k_.count++] = {
        DataOf<float>(gradient),         DataOf<float>(weight),
        DataOf<float>(tensors.means[i]), DataOf<float>(tensors.mean_squares[i]),
        DataOf<uint16_t>(rounded),       weight.numel()};
    cost_.bytes += 7 * BytesOf(weight) + BytesOf(rounded);
    // A temporary copy of the gradient is freed on return, so its kernel must be launched now.
    if (k_.count == gpu::AdamW::kMaxTensors || !gradient.is_same(tensors.gradients[i])) Flush();
  }

  void Flush() {
    if (k_.count == 0) return;
    k_.factors = FactorsOf(step_);
    k_.gradient_scale = DataOf<double>(step_.gradient_scale);
    k_.skip = DataOf<bool>(step_.skip);
    Launch(k_, {step_.gradient_scale, step_.skip}, std::exchange(cost_, {}));
    k_.count = 0;
  }

 private:
  const AdamWStep& step_;
  gpu::AdamW k_{};
  Cost cost_;
};

// Uses a few multi-tensor launches for all the tensors.
at::Tensor SumOfSquaresOnGpu(const std::vector<at::Tensor>& tensors) {
  return at::stack(at::_foreach_norm(tensors, 2)).to(at::kDouble).square().sum();
}

}  // namespace

at::Tensor SumOfSquares(const std::vector<at::Tensor>& tensors, Kernels kernels) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> sums;
  std::vector<at::Tensor> fused;
  for (const at::Tensor& x : tensors) {
    if (const Form form = FormFor(x, kernels); form == Form::kGpuKernel) {
      fused.push_back(x);
    } else {
      sums.push_back(form == Form::kCpuKernel ? SumOfSquaresOnCpu(x)
                                              : Widened(x).square().sum().to(at::kDouble));
    }
  }
  if (!fused.empty()) sums.push_back(SumOfSquaresOnGpu(fused));
  return at::stack(sums).sum();
}

at::Tensor ClipFactor(const at::Tensor& norm, double max_norm) {
  return (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
}

void AdamWUpdate(const AdamWStep& step, const AdamWTensors& tensors, Kernels kernels) {
  const at::NoGradGuard no_grad;
  AdamWOnGpu on_gpu(step);
  for (size_t i = 0; i < tensors.weights.size(); ++i) {
    const at::Tensor& weight = tensors.weights[i];
    for (const at::Tensor& other :
         {tensors.gradients.at(i), tensors.means.at(i), tensors.mean_squares.at(i)}) {
      TORCH_CHECK(other.sizes() == weight.sizes(), "AdamW cannot update shape ", weight.sizes(),
                  " with shape ", other.sizes());
    }
    if (weight.numel() == 0) continue;
    const Form form = FormFor(weight, kernels);
    const at::Tensor rounded = RoundedOf(tensors, i);
    const bool rounds = rounded.defined() && rounded.scalar_type() == at::kBFloat16;
    if (form == Form::kGpuKernel && (rounds || !rounded.defined())) {
      on_gpu.Add(tensors, i, rounded);
    } else {
      form == Form::kCpuKernel ? AdamWOnCpu(step, tensors, i) : ReferenceAdamW(step, tensors, i);
      if (rounded.defined()) rounded.copy_(weight);
    }
    weight.unsafeGetTensorImpl()->bump_version();
  }
  on_gpu.Flush();
}

}  // namespace tessera::ops
