#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernels/norm.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

// Fixed blocks of rows each sum the weight's gradient, so the thread count cannot change it.
constexpr int64_t kBlockRows = 64;

// `saved` is the input, the weight and the statistics. Calls `visit` with each block, its number
// and its first element. That touches so many `more` tensors of the input's size.
template <typename Visit>
void ForEachBlock(const Tensors& saved, bool centers, int more, const Visit& visit) {
  if (Simulation::Skips({saved[0]}, {.bytes = more * Simulation::BytesOf(saved[0])})) return;
  const at::Tensor weight = Dense(saved[1]);
  const int64_t width = weight.numel();
  const int64_t rows = saved[2].size(0);
  WithElement(saved[0], [&]<typename T>() {
    ForRows(CeilDiv(rows, kBlockRows), kBlockRows * width, [&](Range blocks) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t row = block * kBlockRows;
        visit(kernels::NormRows<T>{At<T>(saved[0], row * width), At<T>(weight),
                                   std::min(kBlockRows, rows - row), width,
                                   At<float>(saved[2], 2 * row), centers},
              block, row * width);
      }
    });
  });
}

// For x, the weight, the bias and the branch.
Tensors NormBackward(const Backward& in, bool centers) {
  const at::Tensor dy = Dense(in.grads[0]);
  const at::Tensor residual = in.grads.size() > 1 ? Dense(in.grads[1]) : at::Tensor();
  const at::Tensor dx = at::empty(dy.sizes(), dy.options());
  const at::Tensor parts =
      at::zeros({CeilDiv(in.saved[2].size(0), kBlockRows), centers ? 2 : 1, dy.size(-1)},
                dy.options().dtype(at::kFloat));
  ForEachBlock(in.saved, centers, residual.defined() ? 3 : 2,
               [&]<typename T>(const kernels::NormRows<T>& rows, int64_t block, int64_t first) {
                 kernels::NormBackward(rows, At<T>(dy, first),
                                       residual.defined() ? At<T>(residual, first) : nullptr,
                                       At<T>(dx, first), At<float>(parts, block * parts.stride(0)));
               });
  const at::Tensor sums = parts.sum(0);
  return {dx, sums[0], centers ? sums[1] : at::Tensor(), residual.defined() ? dx : at::Tensor()};
}

// A bias makes it a LayerNorm. With a branch, it normalises the sum, and returns that too.
Tensors Normalize(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  const at::Tensor& branch, double epsilon) {
  const bool centers = bias.defined();
  const at::Tensor input = Dense(x);
  const at::Tensor shifts = centers ? Dense(bias) : bias;
  const at::Tensor addend = branch.defined() ? Dense(branch) : branch;
  Tensors outputs = {at::empty(x.sizes(), x.options())};
  if (branch.defined()) outputs.push_back(at::empty(x.sizes(), x.options()));
  const Tensors saved = {branch.defined() ? outputs[1] : input, weight,
                         at::empty({x.numel() / x.size(-1), 2}, x.options().dtype(at::kFloat))};
  ForEachBlock(saved, centers, branch.defined() ? 3 : 1,
               [&]<typename T>(const kernels::NormRows<T>& rows, int64_t, int64_t first) {
                 if (addend.defined()) {
                   kernels::Add(At<T>(input, first), At<T>(addend, first), rows.rows * rows.width,
                                At<T>(outputs[1], first));
                 }
                 kernels::Norm(rows, centers ? At<T>(shifts) : nullptr, static_cast<float>(epsilon),
                               At<T>(outputs[0], first));
               });
  return Differentiable(centers ? "LayerNorm" : "RmsNorm", {x, weight, bias, branch}, outputs,
                        saved, [centers](const Backward& in) { return NormBackward(in, centers); });
}

void CheckWidth(const at::Tensor& x, const at::Tensor& weight) {
  TORCH_CHECK(weight.sizes() == at::IntArrayRef{x.size(-1)}, "A norm of width ", x.size(-1),
              " cannot use a weight of shape ", weight.sizes());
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
  CheckWidth(x, weight);
  if ((!UsesKernel(kernels, x) || weight.dtype() != x.dtype()) && !StandsIn(x)) {
    return at::rms_norm(x, {x.size(-1)}, weight, epsilon);
  }
  return Normalize(x, weight, {}, {}, epsilon)[0];
}

std::pair<at::Tensor, at::Tensor> AddRmsNorm(const at::Tensor& x, const at::Tensor& branch,
                                             const at::Tensor& weight, double epsilon,
                                             Kernels kernels) {
  if (!UsesKernel(kernels, x) || branch.sizes() != x.sizes() || branch.dtype() != x.dtype() ||
      weight.dtype() != x.dtype()) {
    const at::Tensor sum = x + branch;
    return {sum, RmsNorm(sum, weight, epsilon, kernels)};
  }
  CheckWidth(x, weight);
  const Tensors results = Normalize(x, weight, {}, branch, epsilon);
  return {results[1], results[0]};
}

at::Tensor LayerNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     double epsilon, Kernels kernels) {
  CheckWidth(x, weight);
  CheckWidth(x, bias);
  if ((UsesKernel(kernels, x) && weight.dtype() == x.dtype()) || StandsIn(x)) {
    return Normalize(x, weight, bias, {}, epsilon)[0];
  }
  if (!x.is_cpu() || !at::isReducedFloatingType(x.scalar_type())) {
    return at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
  }
  const auto [y, mean, scale] = at::native_layer_norm(
      x.detach(), {x.size(-1)}, Widened(weight.detach()), Widened(bias.detach()), epsilon);
  return Differentiable("LayerNorm", {x, weight, bias}, {y}, {x, mean, scale, weight},
                        WideLayerNormBackward)[0];
}

}  // namespace tessera::ops
