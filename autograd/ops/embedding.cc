#include <ATen/ATen.h>

#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {
namespace {

// The embedding's backward. Both fast forms sum each row's gradients in float32. ATen sums in the
// table's dtype, and in bfloat16 a frequent token's gradient then stops growing.

Tensors GradientOnCpu(const Backward& in, int64_t rows) {
  const at::Tensor grad = AsMatrix(in.grads[0]);
  const int64_t dim = grad.size(1);
  const at::Tensor flat = in.saved[0].reshape(-1);
  const at::Tensor hits = (flat.ge(0) & flat.lt(rows)).nonzero().view(-1);
  const auto [used, slots] =
      at::_unique(flat.index_select(0, hits), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor sums = at::zeros({used.numel(), dim}, grad.options().dtype(at::kFloat));
  sums.index_add_(0, slots, Widened(grad.index_select(0, hits)));
  return FillGradients(in, 0, {rows}, {dim}, grad.options(),
                       [&](const at::Tensor& table, bool adds) {
                         if (!adds) table.zero_();
                         table.index_add_(0, used, sums.to(table.dtype()));
                       });
}

Tensors GradientOnGpu(const Backward& in, int64_t rows) {
  const at::Tensor dy = AsRows(in.grads[0]);
  const auto [sorted, order] =
      in.saved[0].reshape(-1).sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const auto fill = [&](const at::Tensor& table, bool adds) {
    if (!adds) table.zero_();
    // At most as many rows as there are ids are read and written, in float32.
    Launch(gpu::EmbeddingBackward{MatrixOf(dy), DataOf<int64_t>(sorted), DataOf<int64_t>(order),
                                  MatrixOf(table)},
           {dy, sorted, order}, {.bytes = 8 * static_cast<double>(dy.numel())});
  };
  return FillGradients(in, 0, {rows}, {dy.size(1)}, dy.options().dtype(at::kFloat), fill);
}

at::Tensor LookUp(const at::Tensor& table, const at::Tensor& ids) {
  const at::Tensor outside = ids.lt(0) | ids.ge(table.size(0));
  const at::Tensor padded = table.size(0) > 0 ? table : at::constant_pad_nd(table, {0, 0, 0, 1});
  return at::embedding(padded, ids.masked_fill(outside, 0)).masked_fill_(outside.unsqueeze(-1), 0);
}

at::Tensor LookUpOnGpu(const at::Tensor& table, const at::Tensor& ids) {
  std::vector<int64_t> shape = ids.sizes().vec();
  shape.push_back(table.size(1));
  at::Tensor y = at::empty(shape, table.options());
  const at::Tensor rows = AsRows(table);
  CheckDevices({table, ids});
  Launch(gpu::GatherRows{{MatrixOf(AsMatrix(y)), MatrixOf(rows), DataOf<int64_t>(ids), nullptr, 1}},
         {y, y, ids});
  return y;
}

}  // namespace

at::Tensor Embedding(const at::Tensor& table, const at::Tensor& ids, Kernels kernels) {
  const int64_t rows = table.size(0);
  const Form form = Choose(Op::kEmbedding, kernels, table);
  if (form == Form::kCpuKernel) {
    return Differentiable("Embedding", {table}, {LookUp(table.detach(), ids)}, {ids},
                          [rows](const Backward& in) { return GradientOnCpu(in, rows); })[0];
  }
  if (form == Form::kGpuKernel && ids.numel() > 0) {
    const at::Tensor dense = ids.to(at::kLong).contiguous();
    return Differentiable("Embedding", {table}, {LookUpOnGpu(table, dense)}, {dense},
                          [rows](const Backward& in) { return GradientOnGpu(in, rows); })[0];
  }
  return kernels == Kernels::kFast ? LookUp(Widened(table), ids).to(table.dtype())
                                   : LookUp(table, ids);
}

}  // namespace tessera::ops
