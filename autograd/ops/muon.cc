#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/update.h"

namespace tessera::ops {
namespace {

// A contiguous tensor as one row, or an empty Matrix for an undefined one.
kernels::Matrix RowOf(const at::Tensor& x) {
  return x.defined() ? MatrixOf(x.view({1, -1})) : kernels::Matrix();
}

bool FitsKernel(const at::Tensor& state, at::ScalarType direction, Kernels kernels) {
  return state.is_contiguous() && (direction == at::kFloat || direction == at::kBFloat16) &&
         Choose(Op::kMuon, kernels, state) == Form::kGpuKernel;
}

}  // namespace

at::Tensor UpdateMomentum(const MuonStep& step, const at::Tensor& gradient,
                          const at::Tensor& momentum, at::ScalarType dtype, Kernels kernels) {
  const at::NoGradGuard no_grad;
  const at::Tensor wide = gradient.to(momentum.dtype()).contiguous();
  if (!FitsKernel(momentum, dtype, kernels)) {
    const at::Tensor clipped = at::where(step.skip, momentum, wide * step.gradient_scale);
    momentum.lerp_(clipped, 1 - step.momentum);
    return (step.nesterov ? clipped.lerp_(momentum, step.momentum) : momentum).to(dtype);
  }
  CheckDevices({momentum, step.gradient_scale, step.skip});
  at::Tensor direction = at::empty_like(momentum, dtype);
  Launch(gpu::Momentum{RowOf(wide), RowOf(momentum), RowOf(direction),
                       static_cast<float>(1 - step.momentum), step.nesterov,
                       DataOf<double>(step.gradient_scale), DataOf<bool>(step.skip)},
         {wide, momentum, momentum, direction});
  return direction;
}

void Descend(const MuonStep& step, const at::Tensor& direction, double scale,
             const at::Tensor& weight, const at::Tensor& rounded, Kernels kernels) {
  const at::NoGradGuard no_grad;
  if (!FitsKernel(weight, direction.scalar_type(), kernels) ||
      (rounded.defined() && rounded.scalar_type() != at::kBFloat16)) {
    // A skipped step has factors that change nothing, so that the host need not know of it.
    const at::Tensor rate = step.skip.logical_not().to(at::kDouble) * step.learning_rate;
    weight.mul_(1 - rate * step.weight_decay).addcmul_(direction, rate, -scale);
    if (rounded.defined()) rounded.copy_(weight);
    return;
  }
  CheckDevices({weight, step.skip});
  const at::Tensor dense = Dense(direction);
  Launch(gpu::Descent{RowOf(dense), RowOf(weight), RowOf(rounded),
                      static_cast<float>(1 - step.learning_rate * step.weight_decay),
                      static_cast<float>(step.learning_rate * scale), DataOf<bool>(step.skip)},
         {weight, weight, dense, rounded});
  weight.unsafeGetTensorImpl()->bump_version();
}

}  // namespace tessera::ops
