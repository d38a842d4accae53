#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/norm.h"

namespace tessera::ops {
namespace {

// Each fixed block of rows sums its own part of the weight's gradient, so the result does not
// depend on the thread count.
constexpr int64_t kBlockRows = 64;

// `saved` is the input, the weight and the statistics. Calls `visit` with each block of rows, its
// index and the offset of its first element. For the planner's cost, `visit` touches `more` further
// tensors of the input's size.
template <typename Visit>
void ForEachBlock(const Tensors& saved, bool centers, int more, const Visit& visit) {
  Launch({saved[0]}, {.bytes = more * BytesOf(saved[0])}, [&] {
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
  });
}

// Returns the gradients of x, the weight, the bias and the branch.
Tensors NormBackwardOnCpu(const Backward& in, bool centers) {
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

Tensors NormBackwardOnGpu(const Backward& in, bool centers) {
  // Two for each multiprocessor of an H100. It is fixed so that the sums are the same on every GPU.
  constexpr int64_t kMaxBlocks = 264;
  constexpr int64_t kBlockElements = 4096;
  const at::Tensor x = Packed(in.saved[0]);
  const at::Tensor weight = Packed(in.saved[1]);
  const at::Tensor dy = Packed(in.grads[0]);
  const at::Tensor residual = in.grads.size() > 1 ? Packed(in.grads[1]) : at::Tensor();
  const at::Tensor dx = at::empty(dy.sizes(), dy.options());
  const int64_t width = weight.numel();
  const std::vector<int64_t> widths(centers ? 2 : 1, width);
  const at::Tensor parts = at::empty(
      {std::min(kMaxBlocks, CeilDiv(x.numel(), kBlockElements)), std::ssize(widths) * width},
      in.saved[2].options());
  Launch(gpu::NormBackward{RowsOf(x), RowsOf(weight), DataOf<float>(in.saved[2]), centers,
                           RowsOf(dy), RowsOf(residual), RowsOf(dx), MatrixOf(parts)},
         {x, dy, residual, dx, parts});
  const Tensors sums = FillGradients(
      in, 1, widths, {}, parts.options(),
      [&](const at::Tensor& target, bool adds) { SumRows(parts, target, adds, Kernels::kFast); });
  return {dx, sums[0], centers ? sums[1] : at::Tensor(), dx};
}

// Returns the norm of x + branch and, if `returns_sum`, that sum too. `bias` and `branch` may be
// undefined.
Tensors Normalize(Form form, const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  const at::Tensor& branch, bool returns_sum, double epsilon) {
  CheckDevices({x, weight, bias, branch});
  const bool centers = bias.defined();
  const auto dense = [&](const at::Tensor& t) {
    return form == Form::kGpuKernel || !t.defined() ? Packed(t) : Dense(t);
  };
  const at::Tensor input = dense(x);
  const at::Tensor shifts = dense(bias);
  const at::Tensor addend = dense(branch);
  const at::Tensor y = at::empty(x.sizes(), x.options());
  const at::Tensor sum = branch.defined() ? at::empty(x.sizes(), x.options()) : input;
  const Tensors saved = {sum, weight,
                         at::empty({x.numel() / x.size(-1), 2}, x.options().dtype(at::kFloat))};
  if (form == Form::kGpuKernel) {
    const at::Tensor scales = Packed(weight);
    Launch(gpu::Norm{RowsOf(input), RowsOf(addend), RowsOf(scales), RowsOf(shifts),
                     static_cast<float>(epsilon), RowsOf(sum), RowsOf(y), DataOf<float>(saved[2])},
           {input, y, addend, addend.defined() ? sum : addend});
  } else {
    ForEachBlock(saved, centers, branch.defined() ? 3 : 1,
                 [&]<typename T>(const kernels::NormRows<T>& rows, int64_t, int64_t first) {
                   if (addend.defined()) {
                     kernels::Add(At<T>(input, first), At<T>(addend, first), rows.rows * rows.width,
                                  At<T>(sum, first));
                   }
                   kernels::Norm(rows, centers ? At<T>(shifts) : nullptr,
                                 static_cast<float>(epsilon), At<T>(y, first));
                 });
  }
  auto* const backward = form == Form::kGpuKernel ? NormBackwardOnGpu : NormBackwardOnCpu;
  return Differentiable(centers ? "LayerNorm" : "RmsNorm", {x, weight, bias, branch},
                        returns_sum ? Tensors{y, sum} : Tensors{y}, saved,
                        [=](const Backward& in) { return backward(in, centers); });
}

Form FormFor(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
             Kernels kernels) {
  for (const at::Tensor& vector : {weight, bias.defined() ? bias : weight}) {
    TORCH_CHECK(vector.sizes() == at::IntArrayRef{x.size(-1)}, "A norm of width ", x.size(-1),
                " cannot use a weight of shape ", vector.sizes());
    if (vector.dtype() != x.dtype()) return Form::kReference;
  }
  return Choose(Op::kNorm, kernels, x);
}

// LayerNorm's backward in float32. On a CPU, libtorch accumulates the gradients of the weight and
// bias in 16 bits, where a long sum stops growing.
Tensors WideLayerNormBackward(const Backward& in) {
  const at::Tensor weight = Widened(in.saved[3]);
  const auto [dx, dweight, dbias] = at::native_layer_norm_backward(
      Widened(in.grads[0]), Widened(in.saved[0]), weight.sizes(), in.saved[1], in.saved[2], weight,
      /*bias=*/weight, {true, true, true});
  return {dx, dweight, dbias};
}

}  // namespace

at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                double epsilon, Kernels kernels) {
  if (const Form form = FormFor(x, weight, bias, kernels);
      form != Form::kReference || StandsIn(x)) {
    return Normalize(form, x, weight, bias, {}, /*returns_sum=*/false, epsilon)[0];
  }
  if (!bias.defined()) return at::rms_norm(x, {x.size(-1)}, weight, epsilon);
  if (IsOnGpu(x) || !at::isReducedFloatingType(x.scalar_type())) {
    return at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
  }
  const auto [y, mean, scale] = at::native_layer_norm(
      x.detach(), {x.size(-1)}, Widened(weight.detach()), Widened(bias.detach()), epsilon);
  return Differentiable("LayerNorm", {x, weight, bias}, {y}, {x, mean, scale, weight},
                        WideLayerNormBackward)[0];
}

std::pair<at::Tensor, at::Tensor> AddNorm(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& weight, const at::Tensor& bias,
                                          double epsilon, Kernels kernels) {
  const Form form = FormFor(x, weight, bias, kernels);
  if (form == Form::kReference ||
      (branch.defined() && (branch.sizes() != x.sizes() || branch.dtype() != x.dtype()))) {
    const at::Tensor sum = branch.defined() ? x + branch : x;
    return {sum, Norm(sum, weight, bias, epsilon, kernels)};
  }
  const Tensors results = Normalize(form, x, weight, bias, branch, /*returns_sum=*/true, epsilon);
  return {results[1], results[0]};
}

}  // namespace tessera::ops
