#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/ops/dispatch.h"
#include "autograd/ops/kernels/rms_norm.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

Tensors RmsNormBackward(const Backward& in) {
  // Fixed blocks of rows each sum the weight's gradient, so the thread count cannot change it.
  constexpr int64_t kBlockRows = 64;
  const at::Tensor dy = Dense(in.grads[0]);
  const at::Tensor& x = in.saved[0];
  const at::Tensor weight = Dense(in.saved[1]);
  const at::Tensor& scales = in.saved[2];
  const int64_t width = weight.numel();
  const int64_t rows = scales.numel();
  const at::Tensor dx = at::empty(x.sizes(), x.options());
  const at::Tensor dweights = at::zeros({CeilDiv(rows, kBlockRows), width}, at::kFloat);
  WithElement(x, [&]<typename T>() {
    ForRows(dweights.size(0), kBlockRows * width, [&](Range blocks) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t row = block * kBlockRows;
        kernels::RmsNormBackward(At<T>(dy, row * width), At<T>(x, row * width), At<T>(weight),
                                 At<float>(scales, row), std::min(kBlockRows, rows - row), width,
                                 At<T>(dx, row * width), At<float>(dweights, block * width));
      }
    });
  });
  return {dx, dweights.sum(0)};
}

// On a CPU, libtorch's own sums the gradients of the weight and bias in 16 bits, where a long sum
// stops growing.
Tensors WideLayerNormBackward(const Backward& in) {
  const at::Tensor weight = Widened(in.saved[3]);
  const auto [dx, dweight, dbias] = at::native_layer_norm_backward(
      Widened(in.grads[0]), Widened(in.saved[0]), weight.sizes(), in.saved[1], in.saved[2], weight,
      /*bias=*/weight, {true, true, true});
  return {dx, dweight, dbias};
}

}  // namespace

at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon, Kernels kernels) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(weight.sizes() == at::IntArrayRef{width}, "A norm of width ", width,
              " cannot use a weight of shape ", weight.sizes());
  if (!UsesKernel(kernels, x)) return at::rms_norm(x, {width}, weight, epsilon);

  const at::Tensor input = Dense(x);
  const at::Tensor gains = Dense(weight);
  const at::Tensor y = at::empty(x.sizes(), x.options());
  const at::Tensor scales = at::empty({x.numel() / width}, at::kFloat);
  WithElement(x, [&]<typename T>() {
    ForRows(scales.numel(), width, [&](Range rows) {
      kernels::RmsNorm(At<T>(input, rows.begin * width), At<T>(gains), static_cast<float>(epsilon),
                       rows.size(), width, At<T>(y, rows.begin * width),
                       At<float>(scales, rows.begin));
    });
  });
  return Differentiable("RmsNorm", {x, weight}, {y}, {input, weight, scales}, RmsNormBackward)[0];
}

at::Tensor LayerNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     double epsilon) {
  if (!x.is_cpu() || !at::isReducedFloatingType(x.scalar_type())) {
    return at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
  }
  const auto [y, mean, scale] = at::native_layer_norm(
      x.detach(), {x.size(-1)}, Widened(weight.detach()), Widened(bias.detach()), epsilon);
  return Differentiable("LayerNorm", {x, weight, bias}, {y}, {x, mean, scale, weight},
                        WideLayerNormBackward)[0];
}

}  // namespace tessera::ops
