#include "autograd/ops/kernels/softmax.h"

#include <ATen/ATen.h>

#include <limits>

#include "autograd/cuda/launch.h"
#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

at::Tensor Twin(const at::Tensor& logits, const at::Tensor& targets) {
  const at::Tensor wide = Widened(logits);
  if (logits.size(1) == 0) {
    const at::Tensor zeros = wide.sum(1);
    return at::stack({zeros - std::numeric_limits<double>::infinity(), zeros}, 1);
  }
  const at::Tensor outside = targets.lt(0) | targets.ge(logits.size(1));
  const at::Tensor chosen = wide.gather(1, targets.masked_fill(outside, 0).unsqueeze(1)).squeeze(1);
  return at::stack({wide.logsumexp(1), chosen.masked_fill(outside, 0)}, 1);
}

// The tensors are the logits, the targets and the statistics.
gpu::SoftmaxStatistics OnGpu(const Tensors& saved) {
  TORCH_CHECK(saved[0].is_contiguous(), "A kernel needs contiguous logits");
  return {MatrixOf(saved[0]), saved[1].data_ptr<int64_t>(), saved[2].data_ptr<float>()};
}

void FindStatistics(const Tensors& saved) {
  const at::Tensor& logits = saved[0];
  CheckDevices({logits, saved[1]});
  if (Simulation::Skips({logits})) return;
  if (logits.is_cuda()) return gpu::Launch(OnGpu(saved), logits.device());
  const int64_t classes = logits.size(1);
  WithElement(logits, [&]<typename T>() {
    ForRows(logits.size(0), classes, [&](Range rows) {
      const int64_t row = rows.begin;
      kernels::SoftmaxStatistics(At<T>(logits, row * classes), At<int64_t>(saved[1], row),
                                 rows.size(), classes, At<float>(saved[2], 2 * row));
    });
  });
}

void GradientInto(const at::Tensor& dlogits, const at::Tensor& grads, const Tensors& saved) {
  const at::Tensor& logits = saved[0];
  CheckDevices({logits, saved[1], saved[2], grads});
  if (Simulation::Skips({logits, dlogits})) return;
  if (logits.is_cuda()) {
    return gpu::Launch(
        gpu::SoftmaxStatisticsBackward{OnGpu(saved), grads.data_ptr<float>(), MatrixOf(dlogits)},
        logits.device());
  }
  const int64_t classes = logits.size(1);
  WithElement(logits, [&]<typename T>() {
    ForRows(logits.size(0), classes, [&](Range rows) {
      const int64_t row = rows.begin;
      kernels::SoftmaxStatisticsBackward(At<float>(grads, 2 * row), At<T>(logits, row * classes),
                                         At<int64_t>(saved[1], row), At<float>(saved[2], 2 * row),
                                         rows.size(), classes, At<T>(dlogits, row * classes));
    });
  });
}

Tensors StatisticsBackward(const Backward& in) {
  const at::Tensor dlogits = at::empty(in.saved[0].sizes(), in.saved[0].options());
  GradientInto(dlogits, Dense(in.grads[0]), in.saved);
  return {dlogits};
}

}  // namespace

at::Tensor SoftmaxStatistics(const at::Tensor& logits, const at::Tensor& targets, Kernels kernels) {
  TORCH_CHECK(logits.dim() == 2 && targets.sizes() == at::IntArrayRef{logits.size(0)},
              "Logits of shape ", logits.sizes(), " do not go with targets of shape ",
              targets.sizes());
  if (!UsesEitherKernel(kernels, logits)) return Twin(logits, targets);

  const Tensors saved = {Dense(logits), Dense(targets),
                         at::empty({logits.size(0), 2}, logits.options().dtype(at::kFloat))};
  FindStatistics(saved);
  return Differentiable("SoftmaxStatistics", {logits}, {saved[2]}, saved, StatisticsBackward)[0];
}

void CrossEntropyGradientInPlace(const at::Tensor& logits, const at::Tensor& targets,
                                 const at::Tensor& logsumexp, const at::Tensor& weights,
                                 Kernels kernels) {
  if (logits.numel() == 0) return;
  if (UsesEitherKernel(kernels, logits)) {
    return GradientInto(logits, at::stack({weights, -weights}, 1),
                        {logits, Dense(targets), at::stack({logsumexp, logsumexp}, 1)});
  }
  const at::Tensor outside = targets.lt(0) | targets.ge(logits.size(1));
  const at::Tensor gradient = (logits - logsumexp.unsqueeze(1)).exp_();
  gradient.scatter_add_(1, targets.masked_fill(outside, 0).unsqueeze(1),
                        outside.to(gradient.dtype()).sub_(1).unsqueeze(1));
  at::Tensor target = logits;
  at::mul_out(target, gradient, weights.unsqueeze(1));
}

}  // namespace tessera::ops
