#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/product.h"
#include "autograd/replay.h"
#include "parallel/range.h"

namespace tessera::ops {
namespace {

// A view of all the weights' rows, if they follow each other, as they do in a bucket.
at::Tensor Stacked(const Tensors& weights) {
  const at::Tensor& first = weights[0];
  int64_t rows = 0;
  for (const at::Tensor& weight : weights) {
    if (weight.dim() != 2 || weight.size(1) != first.size(1) || !weight.is_contiguous() ||
        !weight.is_alias_of(first) ||
        weight.storage_offset() != first.storage_offset() + rows * first.size(1)) {
      return {};
    }
    rows += weight.size(0);
  }
  return first.detach().as_strided({rows, first.size(1)}, {first.size(1), 1});
}

Tensors Products(const at::Tensor& x, const Tensors& weights, const Tensors& biases,
                 Kernels kernels) {
  const at::NoGradGuard no_grad;
  const at::Tensor rows = AsRows(x);
  const auto product = [&](const at::Tensor& weight, const at::Tensor& bias) {
    at::Tensor y = at::empty(Resized(x.sizes(), x.dim() - 1, weight.size(0)), x.options());
    Multiply(y.view({rows.size(0), weight.size(0)}), {{rows, weight.t()}}, kernels, bias);
    return y;
  };
  const bool may_fuse = kernels == Kernels::kFast && weights.size() > 1 &&
                        std::ranges::none_of(biases, &at::Tensor::defined);
  if (const at::Tensor all = may_fuse ? Stacked(weights) : at::Tensor(); all.defined()) {
    std::vector<int64_t> widths;
    for (const at::Tensor& weight : weights) widths.push_back(weight.size(0));
    return product(all, {}).split_with_sizes(widths, -1);
  }
  Tensors products;
  for (size_t i = 0; i < weights.size(); ++i) products.push_back(product(weights[i], biases[i]));
  return products;
}

// The inputs are x, the weights and the biases. All but the biases are saved.
Tensors LinearsBackward(const Backward& in, Kernels kernels) {
  const at::Tensor& x = in.saved[0];
  const at::Tensor rows = AsRows(x);
  const size_t count = in.grads.size();
  Tensors gradients(1 + 2 * count);
  Terms terms;
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor dy = AsRows(in.grads[i]);
    terms.emplace_back(dy, in.saved[1 + i]);
    gradients[1 + i] = GradientOf(in, 1 + i, dy.t(), rows, kernels);
    if (in.wanted[1 + count + i]) gradients[1 + count + i] = dy.sum(0);
  }
  if (in.wanted[0]) {
    gradients[0] = at::empty(x.sizes(), x.options());
    Multiply(gradients[0].view(rows.sizes()), terms, kernels);
  }
  return gradients;
}

}  // namespace

at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels) {
  return Linears(x, {weight}, {bias}, kernels)[0];
}

Tensors Linears(const at::Tensor& x, const Tensors& weights, const Tensors& biases,
                Kernels kernels) {
  TORCH_CHECK(!weights.empty() && biases.size() == weights.size(),
              "A linear layer needs a weight, and for each a bias that may be undefined");
  if (kernels == Kernels::kAten && !Replay::Keeps(Replay::Kind::kResult)) {
    Tensors products;
    for (size_t i = 0; i < weights.size(); ++i) {
      products.push_back(at::linear(x, weights[i], biases[i]));
    }
    return products;
  }
  const Tensors saved = Joined({x}, weights);
  return Differentiable(
      "Linear", Joined(saved, biases),
      Replay::Costly(weights.size(), [&] { return Products(x, weights, biases, kernels); }), saved,
      [kernels](const Backward& in) { return LinearsBackward(in, kernels); });
}

}  // namespace tessera::ops
