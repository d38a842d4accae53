#include "autograd/matmul.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <functional>
#include <utility>

#include "autograd/differentiable.h"
#include "autograd/fp8.h"
#include "autograd/operands.h"
#include "autograd/replay.h"
#include "autograd/scaled_matmul.h"
#include "parallel/in_pieces.h"
#include "parallel/range.h"

namespace tessera {
namespace {

// Checks the arguments, and returns `dim` as a non-negative index.
int64_t Check(const at::Tensor& x, const Tensors& weights, int64_t dim) {
  const int64_t wrapped = c10::maybe_wrap_dim(dim, x.dim(), /*wrap_scalar=*/false);
  TORCH_CHECK(wrapped + 1 < x.dim(), "A product in pieces cannot cut dim ", dim,
              ", over which it sums");
  TORCH_CHECK(!weights.empty(), "A product needs a weight");
  for (const at::Tensor& weight : weights) {
    TORCH_CHECK(weight.dim() == 2 && weight.size(1) == x.size(-1) && weight.dtype() == x.dtype(),
                "A weight of ", weight.dtype(), " ", weight.sizes(), " does not fit an input of ",
                x.dtype(), " ", x.sizes());
  }
  return wrapped;
}

// The input's gradient is computed first, so that its reduce-scatter overlaps the matmuls for the
// weights' gradients.
Tensors GatherMatmulBackward(const Backward& in, const ScaledMatmul& by, int64_t dim,
                             const Group& group) {
  const auto [x, operands] = Operands::Restore(in.saved);
  const at::Tensor scales = by.Scales(in.grads, fp8::kGradients);
  std::vector<ScaledTensor> dy;
  dy.reserve(in.grads.size());
  for (size_t i = 0; i < in.grads.size(); ++i) {
    dy.push_back(by.PackForBackward(in.grads[i], scales, i, fp8::kGradients));
  }

  std::function<at::Tensor()> dx;
  if (in.wanted[0]) {
    const std::vector<ScaledTensor> weights = operands.ReadyWeights(by);
    dx = StartSumInPieces(group, x.values.sizes(), dim, in.grads[0].options(),
                          [&](Range range, const at::Tensor& piece) {
                            ScaledMatmul::Terms terms;
                            for (size_t i = 0; i < dy.size(); ++i) {
                              terms.emplace_back(by.Ready(dy[i].Narrowed(dim, range)), weights[i]);
                            }
                            by.Into(piece, terms);
                          });
  }
  Tensors gradients(in.wanted.size());  // Autograd rounds them to the inputs' dtype.
  const ScaledTensor rows = by.ReadyAsRight(x);
  for (size_t i = 0; i < dy.size(); ++i) {
    if (!in.wanted[i + 1]) continue;
    gradients[i + 1] = by.GradientOf(in, i + 1, by.Ready(dy[i]).Transposed(), rows);
  }
  if (dx) gradients[0] = dx();
  return gradients;
}

Tensors MatmulReduceScatterBackward(const Backward& in, const ScaledMatmul& by, int64_t dim,
                                    const Group& group) {
  const auto [x, operands] = Operands::Restore(in.saved);
  const ScaledTensor dy =
      ScaledMatmul::Pack(in.grads[0], by.Scales(in.grads, fp8::kGradients), 0, fp8::kGradients);
  const ScaledTensor weight = operands.ReadyWeight(by, 0);
  const at::Tensor dx =
      in.wanted[0] ? at::empty(x.values.sizes(), in.grads[0].options()) : at::Tensor();
  // Each piece adds to the weight's gradient, and repeated rounding to bfloat16 would lose
  // accuracy.
  const at::ScalarType wide = group.size() > 2 ? at::toOpMathType(by.dtype()) : by.dtype();
  const at::Tensor& like = operands.weight(0);
  const at::Tensor dw =
      in.wanted[1] ? at::empty(like.sizes(), like.options().dtype(wide)) : at::Tensor();
  bool add = false;
  GatherInPieces(group, dy.values, dim, x.values.size(dim),
                 [&](Range range, const at::Tensor& piece) {
                   const ScaledTensor rows = by.Ready(dy.With(piece));
                   if (dx.defined()) {
                     by.Into(dx.narrow(dim, range.begin, range.size()), {{rows, weight}});
                   }
                   if (dw.defined()) {
                     by.Into(dw, {{rows.Transposed(), by.Ready(x.Narrowed(dim, range))}},
                             std::exchange(add, true));
                   }
                 });
  return {dx, dw};
}

}  // namespace

Tensors GatherMatmul(const at::Tensor& x, const Tensors& weights, int64_t dim, int64_t size,
                     const Group& group, const MatmulOptions& options) {
  dim = Check(x, weights, dim);
  const ScaledMatmul by(options, x);
  const Operands operands = Operands::Of(by, x, weights);
  // The matmul results, followed by the gathered input.
  Tensors results = Replay::Costly(weights.size() + 1, [&] {
    const ScaledTensor own = operands.PackInput(x);
    const std::vector<ScaledTensor> ready = operands.ReadyWeights(by);
    const std::vector<int64_t> shape = Resized(x.sizes(), dim, size);
    const at::Tensor whole =
        group.size() == 1 ? own.values : at::empty(shape, own.values.options());
    Tensors products;
    for (const at::Tensor& weight : weights) {
      products.push_back(at::empty(Resized(shape, x.dim() - 1, weight.size(0)), x.options()));
    }
    GatherInPieces(group, own.values, dim, size, [&](Range range, const at::Tensor& piece) {
      const ScaledTensor rows = by.Ready(own.With(piece));
      for (size_t i = 0; i < ready.size(); ++i) {
        by.Into(products[i].narrow(dim, range.begin, range.size()),
                {{rows, ready[i].Transposed()}});
      }
      if (group.size() > 1) whole.narrow(dim, range.begin, range.size()).copy_(piece);
    });
    return Joined(products, {whole});
  });
  const Tensors saved = operands.Save(results.back());
  results.pop_back();
  return Differentiable(
      "GatherMatmul", Joined({x}, weights), results, saved,
      [=](const Backward& in) { return GatherMatmulBackward(in, by, dim, group); });
}

at::Tensor MatmulReduceScatter(const at::Tensor& x, const at::Tensor& weight, int64_t dim,
                               const Group& group, const MatmulOptions& options) {
  dim = Check(x, {weight}, dim);
  const ScaledMatmul by(options, x);
  const Operands operands = Operands::Of(by, x, {weight});
  const ScaledTensor input = operands.PackInput(x);
  const at::Tensor y = Replay::Costly([&] {
    const ScaledTensor ready = operands.ReadyWeight(by, 0).Transposed();
    return StartSumInPieces(group, Resized(x.sizes(), x.dim() - 1, weight.size(0)), dim,
                            x.options(), [&](Range range, const at::Tensor& piece) {
                              by.Into(piece, {{by.Ready(input.Narrowed(dim, range)), ready}});
                            })();
  });
  return Differentiable(
      "MatmulReduceScatter", {x, weight}, {y}, operands.Save(input.values),
      [=](const Backward& in) { return MatmulReduceScatterBackward(in, by, dim, group); })[0];
}

Tensors Matmul(const at::Tensor& x, const Tensors& weights, const MatmulOptions& options) {
  Tensors products = GatherMatmul(x.unsqueeze(0), weights, /*dim=*/0, /*size=*/1, Group(), options);
  for (at::Tensor& product : products) product = product.squeeze(0);
  return products;
}

}  // namespace tessera
