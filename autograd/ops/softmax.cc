#include "kernels/cpu/softmax.h"

#include <ATen/ATen.h>

#include <limits>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

at::Tensor Reference(const at::Tensor& logits, const at::Tensor& targets) {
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
gpu::SoftmaxStatistics SoftmaxArguments(const Tensors& saved) {
  return {MatrixOf(saved[0]), DataOf<int64_t>(saved[1]), DataOf<float>(saved[2])};
}

void FindStatistics(const Tensors& saved) {
  const at::Tensor& logits = saved[0];
  CheckDevices({logits, saved[1]});
  if (IsOnGpu(logits)) return Launch(SoftmaxArguments(saved), {logits});
  Launch({logits}, {}, [&] {
    const int64_t classes = logits.size(1);
    WithElement(logits, [&]<typename T>() {
      ForRows(logits.size(0), classes, [&](Range rows) {
        const int64_t row = rows.begin;
        kernels::SoftmaxStatistics(At<T>(logits, row * classes), At<int64_t>(saved[1], row),
                                   rows.size(), classes, At<float>(saved[2], 2 * row));
      });
    });
  });
}

void GradientInto(const at::Tensor& dlogits, const at::Tensor& grads, const Tensors& saved) {
  const at::Tensor& logits = saved[0];
  CheckDevices({logits, saved[1], saved[2], grads});
  if (IsOnGpu(logits)) {
    return Launch(gpu::SoftmaxStatisticsBackward{SoftmaxArguments(saved), DataOf<float>(grads),
                                                 MatrixOf(dlogits)},
                  {logits, dlogits});
  }
  Launch({logits, dlogits}, {}, [&] {
    const int64_t classes = logits.size(1);
    WithElement(logits, [&]<typename T>() {
      ForRows(logits.size(0), classes, [&](Range rows) {
        const int64_t row = rows.begin;
        kernels::SoftmaxStatisticsBackward(At<float>(grads, 2 * row), At<T>(logits, row * classes),
                                           At<int64_t>(saved[1], row), At<float>(saved[2], 2 * row),
                                           rows.size(), classes, At<T>(dlogits, row * classes));
      });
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
  if (Choose(Op::kCrossEntropy, kernels, logits) == Form::kReference)
    return Reference(logits, targets);

  const Tensors saved = {IsOnGpu(logits) ? AsRows(logits) : Dense(logits), Dense(targets),
                         at::empty({logits.size(0), 2}, logits.options().dtype(at::kFloat))};
  FindStatistics(saved);
  return Differentiable("SoftmaxStatistics", {logits}, {saved[2]}, saved, StatisticsBackward)[0];
}

at::Tensor CrossEntropyInPlace(const at::Tensor& logits, const at::Tensor& targets,
                               Kernels kernels) {
  if (Choose(Op::kCrossEntropy, kernels, logits) == Form::kGpuKernel) {
    const at::Tensor chosen = Dense(targets);
    at::Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
    Launch(gpu::CrossEntropy{MatrixOf(logits), DataOf<int64_t>(chosen), DataOf<float>(losses)},
           {logits, logits, chosen, losses});
    return losses;
  }
  const Tensors statistics = SoftmaxStatistics(logits, targets, kernels).unbind(1);
  const at::Tensor ignored = targets.lt(0);
  CrossEntropyGradientInPlace(logits, targets, statistics[0],
                              ignored.logical_not().to(statistics[0].dtype()), kernels);
  return (statistics[0] - statistics[1]).masked_fill_(ignored, 0);
}

void CrossEntropyGradientInPlace(const at::Tensor& logits, const at::Tensor& targets,
                                 const at::Tensor& logsumexp, const at::Tensor& weights,
                                 Kernels kernels) {
  if (logits.numel() == 0) return;
  if (Choose(Op::kCrossEntropy, kernels, logits) != Form::kReference) {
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
