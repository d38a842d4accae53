#include "autograd/ops/kernels/rope.h"

#include <ATen/ATen.h>

#include "autograd/cuda/launch.h"
#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

// A `direction` of -1 undoes the rotation, which is also its backward.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                  float direction) {
  const at::Tensor input = AsRows(x.detach().flatten(2));
  const int64_t stride = input.stride(0);
  at::Tensor y = at::empty(x.sizes(), x.options());
  if (Simulation::Skips({input, y})) return y;
  const int64_t length = x.size(1);
  const int64_t heads = x.size(2);
  const int64_t half = cos.size(-1);
  const int64_t table_rows = cos.numel() / half;
  const int64_t width = heads * 2 * half;
  if (y.is_cuda()) {
    gpu::Launch(gpu::Rope{MatrixOf(input), cos.data_ptr<float>(), sin.data_ptr<float>(), table_rows,
                          half, direction, MatrixOf(y.view({-1, width}))},
                y.device());
    return y;
  }
  WithElement(x, [&]<typename T>() {
    const T* const source = FirstOf<T>(input);
    T* const target = At<T>(y);
    const float* const cosines = At<float>(cos);
    const float* const sines = At<float>(sin);
    ForRows(x.size(0) * length, width, [&](Range tokens) {
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        const int64_t angles = token % table_rows * half;
        kernels::Rope(source + token * stride, cosines + angles, sines + angles, direction, heads,
                      half, target + token * width);
      }
    });
  });
  return y;
}

}  // namespace

at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                Kernels kernels) {
  TORCH_CHECK(x.dim() == 4 && (cos.dim() == 2 || (cos.dim() == 3 && cos.size(0) == x.size(0))) &&
                  cos.sizes() == sin.sizes() && cos.size(-2) == x.size(1) &&
                  2 * cos.size(-1) == x.size(3),
              "RoPE cannot rotate shape ", x.sizes(), " by tables of shapes ", cos.sizes(), " and ",
              sin.sizes());
  if (!UsesEitherKernel(kernels, x)) {
    const Tensors halves = Widened(x).split(cos.size(-1), -1);
    const at::Tensor c = cos.unsqueeze(-2);
    const at::Tensor s = sin.unsqueeze(-2);
    return at::cat({halves[0] * c - halves[1] * s, halves[1] * c + halves[0] * s}, -1)
        .to(x.dtype());
  }
  CheckDevices({x, cos, sin});
  const Tensors tables = {Dense(cos).to(at::kFloat), Dense(sin).to(at::kFloat)};
  return Differentiable("Rope", {x}, {Rotate(x, tables[0], tables[1], 1)}, tables,
                        [](const Backward& in) {
                          return Tensors{Rotate(in.grads[0], in.saved[0], in.saved[1], -1)};
                        })[0];
}

}  // namespace tessera::ops
