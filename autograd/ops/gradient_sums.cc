#include "autograd/ops/gradient_sums.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "autograd/ops/adjacent.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/norm.h"

namespace tessera::ops {
namespace {

bool SumsByKernel(const at::Tensor& x, const at::Tensor& target, Kernels kernels) {
  return Choose(Op::kGradientSum, kernels, x) == Form::kGpuKernel &&
         target.scalar_type() == at::kFloat;
}

// Views `x` as [rows, columns] with dim 0 as the rows (a vector is one row). Returns undefined if
// that would need a copy.
at::Tensor WithFlatRows(const at::Tensor& x) {
  if (x.dim() < 2) return x.is_contiguous() ? x.view({1, -1}) : at::Tensor();
  return x[0].is_contiguous() ? x.view({x.size(0), -1}) : at::Tensor();
}

// Sums fixed blocks of rows in float32, so that the result does not depend on the thread count.
at::Tensor BlockSumsOnCpu(const at::Tensor& x) {
  constexpr int64_t kBlockRows = 128;
  const at::Tensor sums =
      at::zeros({CeilDiv(x.size(0), kBlockRows), x.size(1)}, x.options().dtype(at::kFloat));
  Launch({x, sums}, {}, [&] {
    WithElement(x, [&]<typename T>() {
      ForRows(sums.size(0), kBlockRows * x.size(1), [&](Range blocks) {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          const Range rows{block * kBlockRows, std::min((block + 1) * kBlockRows, x.size(0))};
          kernels::AddRows<T>(MatrixOf(x).Rows(rows), At<float>(sums, block * x.size(1)));
        }
      });
    });
  });
  return sums;
}

}  // namespace

Tensors FillGradients(const Backward& in, size_t first, at::IntArrayRef rows,
                      at::IntArrayRef row_shape, const at::TensorOptions& options,
                      const Fill& fill) {
  const size_t count = rows.size();
  Tensors gradients(count);
  Tensors places(count);
  std::vector<bool> adds(count);
  bool is_wanted = false;
  for (size_t i = 0; i < count; ++i) {
    if (!in.wanted[first + i]) continue;
    is_wanted = true;
    if (const std::optional<GradientSink::Place> place = in.PlaceFor(first + i)) {
      places[i] = place->tensor;
      adds[i] = place->adds;
    }
  }
  if (!is_wanted) return gradients;
  const at::Tensor all = Stacked(places);
  if (all.defined() && all.element_size() >= static_cast<int64_t>(options.dtype().itemsize()) &&
      std::count(adds.begin(), adds.end(), !adds[0]) == 0) {
    fill(all, adds[0]);
    return gradients;
  }

  std::vector<int64_t> shape = {c10::sum_integers(rows)};
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  const at::Tensor whole = at::empty(shape, options);
  fill(whole, /*adds=*/false);
  const Tensors parts = count == 1 ? Tensors{whole} : whole.split_with_sizes(rows);
  for (size_t i = 0; i < count; ++i) {
    if (places[i].defined()) {
      adds[i] ? places[i].add_(parts[i]) : places[i].copy_(parts[i]);
    } else if (in.wanted[first + i]) {
      gradients[i] = parts[i];
    }
  }
  return gradients;
}

void SumRows(const at::Tensor& x, const at::Tensor& target, bool adds, Kernels kernels) {
  if (!SumsByKernel(x, target, kernels)) {
    const bool by_blocks = Choose(Op::kGradientSum, kernels, x) == Form::kCpuKernel;
    const at::Tensor sums = by_blocks ? BlockSumsOnCpu(AsRows(x)).sum(0)
                                      : x.sum(0, /*keepdim=*/false, target.scalar_type());
    adds ? target.add_(sums) : target.copy_(sums);
    return;
  }
  // A tall matrix is first summed in slabs of rows, to keep about kBlocks thread blocks busy.
  constexpr int64_t kBlocks = 1024;
  constexpr int64_t kBlockColumns = 64;
  constexpr int64_t kMinSlabRows = 256;
  const int64_t slabs =
      std::min(x.size(0) / kMinSlabRows, kBlocks / CeilDiv(x.size(1), kBlockColumns));
  at::Tensor rows = AsRows(x);
  if (slabs > 2) {
    const at::Tensor sums = at::empty({slabs, x.size(1)}, target.options());
    Launch(gpu::ColumnSums{MatrixOf(rows), MatrixOf(sums), false}, {rows, sums});
    rows = sums;
  }
  Launch(gpu::ColumnSums{MatrixOf(rows), MatrixOf(target.view({1, -1})), adds}, {rows, target});
}

void Accumulate(const at::Tensor& x, const at::Tensor& factor, const at::Tensor& target, bool adds,
                Kernels kernels) {
  if (SumsByKernel(x, target, kernels)) {
    const at::Tensor from = WithFlatRows(x);
    const at::Tensor to = WithFlatRows(target);
    if (from.defined() && to.defined()) {
      return Launch(gpu::Accumulate{MatrixOf(from), DataOf<float>(factor), MatrixOf(to), adds},
                    {x, target, factor, adds ? target : at::Tensor()});
    }
  }
  if (!factor.defined()) {
    adds ? target.add_(x) : target.copy_(x);
    return;
  }
  // On a GPU, a 0-dim factor would be rounded to bfloat16 first.
  const at::Tensor by = IsOnGpu(factor) ? factor.view(1) : factor;
  at::Tensor result = target;
  adds ? result.addcmul_(x, by) : at::mul_out(result, x, by);
}

}  // namespace tessera::ops
