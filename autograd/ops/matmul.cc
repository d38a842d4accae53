#include "autograd/ops/matmul.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/gemm.h"

namespace tessera::ops {
namespace {

using kernels::Matrix;

void MultiplyByKernel(const at::Tensor& target, const Terms& terms, const at::Tensor& addend) {
  const bool sums_apart = terms.size() > 1 && target.scalar_type() != at::kFloat;
  const at::Tensor partial =
      sums_apart ? at::empty(target.sizes(), target.options().dtype(at::kFloat)) : target;
  at::Tensor so_far =
      addend.defined() && !addend.is_same(target) ? Dense(addend).expand_as(target) : addend;
  for (size_t i = 0; i < terms.size(); ++i) {
    const at::Tensor a = WithUnitStride(terms[i].first);
    const at::Tensor b = WithUnitStride(terms[i].second);
    const at::Tensor& c = i + 1 == terms.size() ? target : partial;
    Launch({a, b, so_far, c}, CostOf(a, c), [&] {
      GemmOnThreads(MatrixOf(a), MatrixOf(b), so_far.defined() ? MatrixOf(so_far) : Matrix(),
                    MatrixOf(c));
    });
    so_far = partial;
  }
}

void MultiplyByAten(at::Tensor target, const Terms& terms, at::Tensor so_far, Kernels kernels) {
  for (const auto& [a, b] : terms) {
    if (target.scalar_type() == at::kFloat && target.numel() > 0 &&
        (!so_far.defined() || so_far.is_same(target)) &&
        Choose(Op::kMatmul, kernels, a) == Form::kCublas) {
      so_far.defined() ? at::addmm_out(target, so_far, a, b, at::kFloat)
                       : at::mm_out(target, a, b, at::kFloat);
    } else if (a.dtype() != target.dtype()) {
      so_far.defined() ? at::add_out(target, so_far, a.mm(b)) : target.copy_(a.mm(b));
    } else {
      so_far.defined() ? at::addmm_out(target, so_far, a, b) : at::mm_out(target, a, b);
    }
    so_far = target;
  }
}

}  // namespace

bool MultipliesByKernel(const at::Tensor& x, Kernels kernels) {
  return Choose(Op::kMatmul, kernels, x) == Form::kCpuKernel;
}

bool CpuHasBFloat16Matmul() { return kernels::HasBFloat16Instructions(); }

void Multiply(const at::Tensor& target, const Terms& terms, Kernels kernels,
              const at::Tensor& addend) {
  // Without this, libtorch's profiler and other observers would not see a matmul by our kernel.
  RECORD_FUNCTION("tessera::multiply", c10::ArrayRef<const c10::IValue>());
  bool by_kernel = target.numel() > 0 &&
                   (target.scalar_type() == at::kFloat || target.scalar_type() == at::kBFloat16);
  for (const auto& [a, b] : terms) {
    TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && a.dtype() == b.dtype() &&
                    target.sizes().equals({a.size(0), b.size(1)}) &&
                    (target.is_contiguous() || target.stride(1) == 1),
                "Cannot multiply ", a.dtype(), " ", a.sizes(), " by ", b.dtype(), " ", b.sizes(),
                " into ", target.sizes());
    CheckDevices({target, a, b, addend});
    by_kernel = by_kernel && MultipliesByKernel(a, kernels);
  }
  TORCH_CHECK(!terms.empty(), "A sum of products needs a term");
  TORCH_CHECK(
      !addend.defined() || addend.is_same(target) || addend.sizes().equals({target.size(1)}),
      "A bias of shape ", addend.sizes(), " does not fit ", target.size(1), " outputs");
  by_kernel ? MultiplyByKernel(target, terms, addend)
            : MultiplyByAten(target, terms, addend, kernels);
}

at::Tensor GradientOf(const Backward& in, size_t input, const at::Tensor& a, const at::Tensor& b,
                      Kernels kernels) {
  return GradientsOf(in, input, {a.size(0)}, a, b, kernels)[0];
}

Tensors GradientsOf(const Backward& in, size_t first, const std::vector<int64_t>& rows,
                    const at::Tensor& a, const at::Tensor& b, Kernels kernels) {
  return in.NowOrLater(first, rows.size(), [=](const Backward& sinks) {
    const auto fill = [&](const at::Tensor& target, bool adds) {
      Multiply(target, {{a, b}}, kernels, adds ? target : at::Tensor());
    };
    return FillGradients(sinks, first, rows, {b.size(1)}, a.options(), fill);
  });
}

using kernels::Matrix;

at::Tensor WithUnitStride(const at::Tensor& x) {
  return x.stride(-1) == 1 || x.stride(-2) == 1 ? x.detach() : Dense(x);
}

Cost CostOf(const at::Tensor& factor, const at::Tensor& product) {
  return {Cost::Kind::kMatmul,
          2 * static_cast<double>(factor.size(-1)) * static_cast<double>(product.numel())};
}

void GemmOnThreads(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  const int64_t threads =
      std::clamp<int64_t>(c.rows * c.columns * a.columns / kMatmulGrain, 1, at::get_num_threads());
  // Each thread packs its own rows and columns, so their parts are as square as can be.
  const auto edges = [&](int64_t down) { return c.rows / down + c.columns / (threads / down); };
  int64_t down = 1;
  for (int64_t other = 2; other <= threads; ++other) {
    if (threads % other == 0 && edges(other) < edges(down)) down = other;
  }
  ParallelFor(threads, 1, [&](Range parts) {
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      const Range rows = SplitRange(c.rows, down, part % down);
      const Range columns = SplitRange(c.columns, threads / down, part / down);
      if (rows.size() == 0 || columns.size() == 0) continue;
      kernels::Gemm(a.Rows(rows), b.Columns(columns), addend.Rows(rows).Columns(columns),
                    c.Rows(rows).Columns(columns));
    }
  });
}

}  // namespace tessera::ops
