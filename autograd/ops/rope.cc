#include "kernels/cpu/rope.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

// A `direction` of -1 undoes the rotation, which is also its backward.
at::Tensor RotateOnCpu(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                       float direction) {
  const at::Tensor input = AsRows(x.detach().flatten(2));
  const int64_t stride = input.stride(0);
  at::Tensor y = at::empty(x.sizes(), x.options());
  Launch({input, y}, {}, [&] {
    const int64_t length = x.size(1);
    const int64_t heads = x.size(2);
    const int64_t half = cos.size(-1);
    const int64_t table_rows = cos.numel() / half;
    const int64_t width = heads * 2 * half;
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
  });
  return y;
}

// Rotates one to three tensors, of which the third (the values) is only copied. In backward, where
// `direction` is -1, the results lie side by side in one tensor.
Tensors RotateOnGpu(const Tensors& parts, const at::Tensor& cos, const at::Tensor& sin,
                    float direction) {
  const at::Tensor& first = parts[0];
  std::vector<int64_t> heads;
  for (const at::Tensor& x : parts) heads.push_back(x.size(2));
  Tensors results;
  if (direction < 0) {
    results = at::empty(Resized(first.sizes(), 2, c10::sum_integers(heads)), first.options())
                  .split_with_sizes(heads, 2);
  } else {
    for (const at::Tensor& x : parts) results.push_back(at::empty(x.sizes(), x.options()));
  }
  const int64_t half = cos.size(-1);
  gpu::Rope k{{}, {}, DataOf<float>(cos), DataOf<float>(sin), cos.numel() / half, half, direction};
  Tensors inputs(3);
  Cost writes;
  for (size_t i = 0; i < parts.size(); ++i) {
    inputs[i] = AsRows(parts[i].detach().flatten(2));
    k.x[i] = MatrixOf(inputs[i]);
    k.y[i] = MatrixOf(results[i].view(inputs[i].sizes()));
    writes.bytes += BytesOf(results[i]);
  }
  Launch(k, {inputs[0], inputs[1], inputs[2], cos, sin}, writes);
  return results;
}

Tensors Rotated(const Tensors& parts, const at::Tensor& cos, const at::Tensor& sin) {
  const auto rotate = [](const Tensors& x, const Tensors& by, float direction) {
    return IsOnGpu(x[0]) ? RotateOnGpu(x, by[0], by[1], direction)
                         : Tensors{RotateOnCpu(x[0], by[0], by[1], direction)};
  };
  CheckDevices({parts[0], cos, sin});
  const Tensors tables = {Dense(cos).to(at::kFloat), Dense(sin).to(at::kFloat)};
  return Differentiable("Rope", parts, rotate(parts, tables, 1), tables,
                        [rotate](const Backward& in) { return rotate(in.grads, in.saved, -1); });
}

void CheckTables(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  TORCH_CHECK(x.dim() == 4 && (cos.dim() == 2 || (cos.dim() == 3 && cos.size(0) == x.size(0))) &&
                  cos.sizes() == sin.sizes() && cos.size(-2) == x.size(1) &&
                  2 * cos.size(-1) == x.size(3),
              "RoPE cannot rotate shape ", x.sizes(), " by tables of shapes ", cos.sizes(), " and ",
              sin.sizes());
}

}  // namespace

at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                Kernels kernels) {
  CheckTables(x, cos, sin);
  if (Choose(Op::kRope, kernels, x) != Form::kReference) return Rotated({x}, cos, sin)[0];
  const Tensors halves = Widened(x).split(cos.size(-1), -1);
  const at::Tensor c = cos.unsqueeze(-2);
  const at::Tensor s = sin.unsqueeze(-2);
  return at::cat({halves[0] * c - halves[1] * s, halves[1] * c + halves[0] * s}, -1).to(x.dtype());
}

Tensors RopeQkv(const Tensors& qkv, const at::Tensor& cos, const at::Tensor& sin, Kernels kernels) {
  const auto is_like_queries = [&](const at::Tensor& x) {
    return x.dim() == 4 && x.dtype() == qkv[0].dtype() && x.numel() > 0 &&
           x.sizes().equals(Resized(qkv[0].sizes(), 2, x.size(2)));
  };
  TORCH_CHECK(qkv.size() == 3, "RopeQkv takes queries, keys and values");
  CheckTables(qkv[0], cos, sin);
  if (Choose(Op::kRope, kernels, qkv[0]) == Form::kGpuKernel &&
      std::ranges::all_of(qkv, is_like_queries)) {
    return Rotated(qkv, cos, sin);
  }
  const at::Tensor query = Rope(qkv[0], cos, sin, kernels);
  return {query, Rope(qkv[1], cos, sin, kernels), qkv[2]};
}

}  // namespace tessera::ops
