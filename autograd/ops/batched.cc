// Batched matmuls and transposes.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/matmul.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/gemm.h"

namespace tessera::ops {
namespace {

using kernels::Matrix;

// The matmul of two [batch, rows, columns] tensors, outside autograd.
at::Tensor Batched(const at::Tensor& a_in, const at::Tensor& b_in) {
  CheckDevices({a_in, b_in});
  if (IsOnGpu(a_in)) return a_in.detach().bmm(b_in.detach());
  const at::Tensor a = WithUnitStride(a_in);
  const at::Tensor b = WithUnitStride(b_in);
  at::Tensor c = at::empty({a.size(0), a.size(1), b.size(2)}, a.options());
  Launch({a, b, c}, CostOf(a, c), [&] {
    const auto multiply = [&](Range samples, auto* gemm) {
      for (int64_t i = samples.begin; i < samples.end; ++i) {
        const auto own = [i](const at::Tensor& x) { return MatrixOf(x, 1, 2, i * x.stride(0)); };
        gemm(own(a), own(b), {}, own(c));
      }
    };
    if (c.size(0) < at::get_num_threads()) {
      multiply({0, c.size(0)}, GemmOnThreads);
    } else {
      ParallelFor(c.size(0), CeilDiv(kMatmulGrain, a.size(1) * a.size(2) * b.size(2)),
                  [&](Range samples) { multiply(samples, kernels::Gemm); });
    }
  });
  return c;
}

// A gradient is laid out as its input is, so that it undoes a transposed view without a copy.
Tensors BatchedBackward(const Backward& in) {
  const auto like = [](const at::Tensor& input, const at::Tensor& a, const at::Tensor& b) {
    return input.stride(2) == 1 ? Batched(a, b) : Batched(b.mT(), a.mT()).mT();
  };
  const at::Tensor& a = in.saved[0];
  const at::Tensor& b = in.saved[1];
  const at::Tensor dy = WithUnitStride(in.grads[0]);
  return {in.wanted[0] ? like(a, dy, b.mT()) : at::Tensor(),
          in.wanted[1] ? like(b, a.mT(), dy) : at::Tensor()};
}

at::Tensor TransposedOnCpu(const at::Tensor& x) {
  at::Tensor source = WithUnitStride(x).mT();
  if (source.is_contiguous()) return source;
  at::Tensor y = at::empty(source.sizes(), x.options());
  Launch({source, y}, {}, [&] {
    for (int64_t i = 0; i < y.size(0); ++i) {
      const Matrix from = MatrixOf(source[i]);
      const Matrix to = MatrixOf(y[i]);
      ForRows(to.rows, to.columns,
              [&](Range rows) { kernels::CopyMatrix(from.Rows(rows), to.Rows(rows)); });
    }
  });
  return y;
}

at::Tensor TransposedOnGpu(const at::Tensor& x) {
  const int64_t bytes = x.element_size() * (x.dim() == 4 ? x.size(3) : 1);
  const bool has_packs =
      x.dim() == 3 ? (x.size(1) | x.size(2)) % gpu::kPackSize == 0 : bytes % 16 == 0;
  const at::Tensor source = x.detach().transpose(1, 2);
  if (!has_packs || !x.is_contiguous() || x.storage_offset() % gpu::kPackSize != 0) {
    return source.contiguous();
  }
  at::Tensor y = at::empty(source.sizes(), x.options());
  Launch(
      gpu::Transpose{static_cast<std::byte*>(x.data_ptr()), static_cast<std::byte*>(y.data_ptr()),
                     x.size(0), x.size(1), x.size(2), bytes},
      {x, y});
  return y;
}

}  // namespace

at::Tensor BatchedMatmul(const at::Tensor& a, const at::Tensor& b, Kernels kernels) {
  TORCH_CHECK(a.dim() > 2 && a.dim() == b.dim() && a.size(-1) == b.size(-2) &&
                  a.sizes().slice(0, a.dim() - 2) == b.sizes().slice(0, b.dim() - 2) &&
                  a.dtype() == b.dtype(),
              "Cannot multiply ", a.dtype(), " ", a.sizes(), " by ", b.dtype(), " ", b.sizes());
  if (Choose(Op::kMatmul, kernels, a) == Form::kReference || b.numel() == 0) return a.matmul(b);
  const Tensors inputs = {a.flatten(0, -3), b.flatten(0, -3)};
  return Differentiable("BatchedMatmul", inputs, {Batched(inputs[0], inputs[1])}, inputs,
                        BatchedBackward)[0]
      .view(Resized(a.sizes(), a.dim() - 1, b.size(-1)));
}

at::Tensor Transpose(const at::Tensor& x, Kernels kernels) {
  TORCH_CHECK(x.dim() == 3 || x.dim() == 4, "Transpose takes three or four dims, but got ",
              x.sizes());
  const Form form = Choose(Op::kTranspose, kernels, x);
  const at::Tensor view = x.transpose(1, 2);
  if (form == Form::kReference ||
      (form == Form::kCpuKernel ? x.dim() == 4 : view.is_contiguous())) {
    return view.contiguous();
  }
  auto* const transposed = form == Form::kCpuKernel ? TransposedOnCpu : TransposedOnGpu;
  return Differentiable("Transpose", {x}, {transposed(x)}, {}, [transposed](const Backward& in) {
    return Tensors{transposed(in.grads[0])};
  })[0];
}

}  // namespace tessera::ops
