#include "autograd/ops/product.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernels/gemm.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

using kernels::Matrix;

// The multiply-adds that a thread is worth.
constexpr int64_t kGrain = 1 << 20;

at::Tensor WithUnitStride(const at::Tensor& x) {
  return x.stride(-1) == 1 || x.stride(-2) == 1 ? x.detach() : Dense(x);
}

Cost CostOf(const at::Tensor& factor, const at::Tensor& product) {
  return {Cost::Kind::kProduct,
          2 * static_cast<double>(factor.size(-1)) * static_cast<double>(product.numel())};
}

// Each thread packs its own rows and columns, so their parts are as square as can be.
void GemmOnThreads(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  const int64_t threads =
      std::clamp<int64_t>(c.rows * c.columns * a.columns / kGrain, 1, at::get_num_threads());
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

void MultiplyByKernel(const at::Tensor& target, const Terms& terms, const at::Tensor& addend) {
  const bool sums_apart = terms.size() > 1 && target.scalar_type() != at::kFloat;
  const at::Tensor partial =
      sums_apart ? at::empty(target.sizes(), target.options().dtype(at::kFloat)) : target;
  at::Tensor so_far = addend.defined() ? Dense(addend).expand_as(target) : addend;
  for (size_t i = 0; i < terms.size(); ++i) {
    const at::Tensor a = WithUnitStride(terms[i].first);
    const at::Tensor b = WithUnitStride(terms[i].second);
    const at::Tensor& c = i + 1 == terms.size() ? target : partial;
    if (!Simulation::Skips({a, b, so_far, c}, CostOf(a, c))) {
      GemmOnThreads(MatrixOf(a), MatrixOf(b), so_far.defined() ? MatrixOf(so_far) : Matrix(),
                    MatrixOf(c));
    }
    so_far = partial;
  }
}

void MultiplyByAten(at::Tensor target, const Terms& terms, at::Tensor so_far) {
  for (const auto& [a, b] : terms) {
    if (a.dtype() != target.dtype()) {
      so_far.defined() ? at::add_out(target, so_far, a.mm(b)) : target.copy_(a.mm(b));
    } else {
      so_far.defined() ? at::addmm_out(target, so_far, a, b) : at::mm_out(target, a, b);
    }
    so_far = target;
  }
}

// Of two tensors of [batch, rows, columns].
at::Tensor Batched(const at::Tensor& a_in, const at::Tensor& b_in) {
  const at::Tensor a = WithUnitStride(a_in);
  const at::Tensor b = WithUnitStride(b_in);
  at::Tensor c = at::empty({a.size(0), a.size(1), b.size(2)}, a.options());
  if (Simulation::Skips({a, b, c}, CostOf(a, c))) return c;
  const auto multiply = [&](Range samples, auto* gemm) {
    for (int64_t i = samples.begin; i < samples.end; ++i) {
      const auto own = [i](const at::Tensor& x) { return MatrixOf(x, 1, 2, i * x.stride(0)); };
      gemm(own(a), own(b), {}, own(c));
    }
  };
  if (c.size(0) < at::get_num_threads()) {
    multiply({0, c.size(0)}, GemmOnThreads);
  } else {
    ParallelFor(c.size(0), CeilDiv(kGrain, a.size(1) * a.size(2) * b.size(2)),
                [&](Range samples) { multiply(samples, kernels::Gemm); });
  }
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

at::Tensor Transposed(const at::Tensor& x) {
  at::Tensor source = WithUnitStride(x).mT();
  if (source.is_contiguous()) return source;
  at::Tensor y = at::empty(source.sizes(), x.options());
  if (Simulation::Skips({source, y})) return y;
  for (int64_t i = 0; i < y.size(0); ++i) {
    const Matrix from = MatrixOf(source[i]);
    const Matrix to = MatrixOf(y[i]);
    ForRows(to.rows, to.columns,
            [&](Range rows) { kernels::CopyMatrix(from.Rows(rows), to.Rows(rows)); });
  }
  return y;
}

}  // namespace

bool MultipliesByKernel(const at::Tensor& x, Kernels kernels) {
  return UsesKernel(kernels, x) &&
         (x.scalar_type() == at::kFloat || !kernels::HasBFloat16Instructions());
}

void Multiply(const at::Tensor& target, const Terms& terms, Kernels kernels,
              const at::Tensor& addend) {
  bool by_kernel = UsesKernel(kernels, target);
  for (const auto& [a, b] : terms) {
    TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) && a.dtype() == b.dtype() &&
                    target.sizes().equals({a.size(0), b.size(1)}) && target.is_contiguous(),
                "Cannot multiply ", a.dtype(), " ", a.sizes(), " by ", b.dtype(), " ", b.sizes(),
                " into ", target.sizes());
    by_kernel = by_kernel && MultipliesByKernel(a, kernels);
  }
  TORCH_CHECK(!terms.empty(), "A sum of products needs a term");
  TORCH_CHECK(
      !addend.defined() || addend.is_same(target) || addend.sizes().equals({target.size(1)}),
      "A bias of shape ", addend.sizes(), " does not fit ", target.size(1), " outputs");
  by_kernel ? MultiplyByKernel(target, terms, addend) : MultiplyByAten(target, terms, addend);
}

at::Tensor GradientOf(const Backward& in, size_t input, const at::Tensor& a, const at::Tensor& b,
                      Kernels kernels) {
  if (!in.wanted[input]) return {};
  if (const auto place = in.PlaceFor(input)) {
    Multiply(place->tensor, {{a, b}}, kernels, place->adds ? place->tensor : at::Tensor());
    return {};
  }
  at::Tensor gradient = at::empty({a.size(0), b.size(1)}, a.options());
  Multiply(gradient, {{a, b}}, kernels);
  return gradient;
}

at::Tensor BatchedMatmul(const at::Tensor& a, const at::Tensor& b, Kernels kernels) {
  TORCH_CHECK(a.dim() > 2 && a.dim() == b.dim() && a.size(-1) == b.size(-2) &&
                  a.sizes().slice(0, a.dim() - 2) == b.sizes().slice(0, b.dim() - 2) &&
                  a.dtype() == b.dtype(),
              "Cannot multiply ", a.dtype(), " ", a.sizes(), " by ", b.dtype(), " ", b.sizes());
  if (!MultipliesByKernel(a, kernels) || b.numel() == 0) return a.matmul(b);
  const Tensors inputs = {a.flatten(0, -3), b.flatten(0, -3)};
  return Differentiable("BatchedMatmul", inputs, {Batched(inputs[0], inputs[1])}, inputs,
                        BatchedBackward)[0]
      .view(Resized(a.sizes(), a.dim() - 1, b.size(-1)));
}

at::Tensor Transpose(const at::Tensor& x, Kernels kernels) {
  TORCH_CHECK(x.dim() == 3, "Transpose takes [batch, rows, columns], but got ", x.sizes());
  if (!UsesKernel(kernels, x)) return x.mT().contiguous();
  return Differentiable("Transpose", {x}, {Transposed(x)}, {},
                        [](const Backward& in) { return Tensors{Transposed(in.grads[0])}; })[0];
}

}  // namespace tessera::ops
