#include "autograd/grouped_matmul.h"

#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/fp8.h"
#include "autograd/operands.h"
#include "autograd/replay.h"
#include "autograd/scaled_matmul.h"
#include "parallel/range.h"

namespace tessera {
namespace {

at::Tensor RowsOf(const at::Tensor& x, Range range) {
  return x.narrow(0, range.begin, range.size());
}

Tensors Gradients(const Backward& in, const ScaledMatmul& by, const std::vector<Range>& groups) {
  const auto [x, operands] = Operands::Restore(in.saved);
  const ScaledTensor dy =
      ScaledMatmul::Pack(in.grads[0], by.Scales(in.grads, fp8::kGradients), 0, fp8::kGradients);
  Tensors gradients(groups.size() + 1);  // Autograd rounds them to the inputs' dtype.
  if (in.wanted[0]) gradients[0] = at::empty(x.values.sizes(), in.grads[0].options());
  for (size_t i = 0; i < groups.size(); ++i) {
    if (groups[i].size() == 0) {
      if (in.wanted[i + 1]) gradients[i + 1] = at::zeros_like(operands.weight(i));
      continue;
    }
    const ScaledTensor rows = by.Ready(dy.Narrowed(0, groups[i]));
    if (in.wanted[0]) {
      by.Into(RowsOf(gradients[0], groups[i]), {{rows, operands.ReadyWeight(by, i)}});
    }
    if (!in.wanted[i + 1]) continue;
    gradients[i + 1] =
        by.GradientOf(in, i + 1, rows.Transposed(), by.Ready(x.Narrowed(0, groups[i])));
  }
  return gradients;
}

}  // namespace

at::Tensor GroupedMatmul(const at::Tensor& x, const Tensors& weights,
                         const std::vector<int64_t>& rows, int64_t out,
                         const MatmulOptions& options) {
  TORCH_CHECK(x.dim() == 2 && weights.size() == rows.size(),
              "A grouped product needs a matrix, and a count of rows for each weight");
  std::vector<Range> groups;
  int64_t end = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    TORCH_CHECK(rows[i] == 0 || (rows[i] > 0 && weights[i].sizes().equals({out, x.size(1)})),
                "A weight of shape ", weights[i].sizes(), " cannot turn ", rows[i], " rows of ",
                x.size(1), " features into ", out);
    groups.push_back({end, end + rows[i]});
    end += rows[i];
  }
  TORCH_CHECK(end == x.size(0), "The groups have ", end, " rows, but the input has ", x.size(0));

  const ScaledMatmul by(options, x);
  const Operands operands = Operands::Of(by, x, weights);
  const ScaledTensor packed = operands.PackInput(x);

  const at::Tensor y = Replay::Costly([&] {
    at::Tensor product = at::empty({end, out}, x.options());
    for (size_t i = 0; i < groups.size(); ++i) {
      if (groups[i].size() == 0) continue;
      by.Into(RowsOf(product, groups[i]), {{by.Ready(packed.Narrowed(0, groups[i])),
                                            operands.ReadyWeight(by, i).Transposed()}});
    }
    return product;
  });
  return Differentiable("GroupedMatmul", Joined({x}, weights), {y}, operands.Save(packed.values),
                        [by, groups](const Backward& in) { return Gradients(in, by, groups); })[0];
}

}  // namespace tessera
