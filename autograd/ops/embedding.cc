#include <ATen/ATen.h>

#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {
namespace {

// Sums each row's gradients in float32. ATen sums in the table's dtype, and in bfloat16 a common
// token's gradient then stops growing.
at::Tensor TableGradient(const Backward& in, int64_t rows) {
  const at::Tensor& grad = in.grads[0];
  const int64_t dim = grad.size(-1);
  const at::Tensor flat = in.saved[0].reshape(-1);
  const at::Tensor hits = (flat.ge(0) & flat.lt(rows)).nonzero().view(-1);
  const auto [used, slots] =
      at::_unique(flat.index_select(0, hits), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor sums = at::zeros({used.numel(), dim}, grad.options().dtype(at::kFloat));
  sums.index_add_(0, slots, Widened(grad.reshape({-1, dim}).index_select(0, hits)));
  const auto place = in.PlaceFor(0);
  const at::Tensor table = place ? place->tensor : at::empty({rows, dim}, grad.options());
  if (!place || !place->adds) table.zero_();
  table.index_add_(0, used, sums.to(table.dtype()));
  return place ? at::Tensor() : table;
}

}  // namespace

at::Tensor Embedding(const at::Tensor& table, const at::Tensor& ids, Kernels kernels) {
  // For fewer ids, libtorch's GPU kernel sums the gradient in the table's dtype.
  constexpr int64_t kFewestIds = 3073;
  if (kernels == Kernels::kFast && Simulation::TypeOf(table) == at::kCUDA &&
      table.scalar_type() == at::kBFloat16 && ids.numel() < kFewestIds) {
    const at::Tensor more = at::constant_pad_nd(ids.reshape(-1), {0, kFewestIds - ids.numel()}, -1);
    std::vector<int64_t> shape = ids.sizes().vec();
    shape.push_back(table.size(1));
    return Embedding(table, more, kernels).narrow(0, 0, ids.numel()).view(shape).clone();
  }
  const int64_t rows = table.size(0);
  const auto look_up = [&](const at::Tensor& source) {
    const at::Tensor outside = ids.lt(0) | ids.ge(rows);
    const at::Tensor padded = rows > 0 ? source : at::constant_pad_nd(source, {0, 0, 0, 1});
    return at::embedding(padded, ids.masked_fill(outside, 0))
        .masked_fill_(outside.unsqueeze(-1), 0);
  };
  if (!UsesKernel(kernels, table)) return look_up(table);
  return Differentiable("Embedding", {table}, {look_up(table.detach())}, {ids},
                        [rows](const Backward& in) { return Tensors{TableGradient(in, rows)}; })[0];
}

}  // namespace tessera::ops
