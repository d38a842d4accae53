#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/adjacent.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/matmul.h"
#include "autograd/ops/ops.h"
#include "autograd/replay.h"
#include "parallel/range.h"

namespace tessera::ops {
namespace {

// Consecutive layers that are fused into one matmul.
struct Run {
  std::span<const at::Tensor> In(std::span<const at::Tensor> all) const {
    return all.subspan(first, count);
  }

  std::vector<int64_t> Widths(std::span<const at::Tensor> weights) const {
    std::vector<int64_t> widths;
    for (const at::Tensor& weight : In(weights)) widths.push_back(weight.size(0));
    return widths;
  }

  size_t first;
  size_t count;
};

// Groups the layers into runs. `joins(i)` says whether layer i can be fused with layer i - 1,
// provided that their weights are adjacent in memory.
std::vector<Run> RunsOf(std::span<const at::Tensor> weights, Kernels kernels,
                        const std::function<bool(size_t)>& joins) {
  std::vector<Run> runs;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (i > 0 && kernels == Kernels::kFast && Follows(weights[i - 1], weights[i]) && joins(i)) {
      ++runs.back().count;
    } else {
      runs.push_back({i, 1});
    }
  }
  return runs;
}

Tensors Matmuls(const at::Tensor& x, const Tensors& weights, const Tensors& biases,
                at::ScalarType dtype, Kernels kernels) {
  const at::NoGradGuard no_grad;
  const at::Tensor rows = AsRows(x);
  const auto joins = [&](size_t i) {
    return biases[i].defined() ? Follows(biases[i - 1], biases[i]) : !biases[i - 1].defined();
  };
  Tensors products;
  for (const Run& run : RunsOf(weights, kernels, joins)) {
    const at::Tensor weight = Stacked(run.In(weights));
    const at::Tensor y =
        at::empty(Resized(x.sizes(), x.dim() - 1, weight.size(0)), x.options().dtype(dtype));
    Multiply(y.view({rows.size(0), weight.size(0)}), {{rows, weight.t()}}, kernels,
             Stacked(run.In(biases)));
    products = Joined(std::move(products),
                      run.count == 1 ? Tensors{y} : y.split_with_sizes(run.Widths(weights), -1));
  }
  return products;
}

// The inputs are x, the weights and the biases. All but the biases are saved.
Tensors LinearsBackward(const Backward& in, Kernels kernels) {
  const at::Tensor& x = in.saved[0];
  const at::Tensor rows = AsRows(x);
  const auto weights = std::span(in.saved).subspan(1);
  const size_t count = weights.size();
  Tensors grads;
  for (const at::Tensor& grad : in.grads) grads.push_back(AsRows(grad).to(x.dtype()));

  Tensors gradients(1 + 2 * count);
  Terms terms;
  const auto joins = [&](size_t i) { return IsBeside(grads[i - 1], grads[i]); };
  for (const Run& run : RunsOf(weights, kernels, joins)) {
    const at::Tensor dy = SideBySide(run.In(grads));
    terms.emplace_back(dy, Stacked(run.In(weights)));
    const auto fill = [&](size_t first, at::IntArrayRef row_shape, const Fill& how) {
      std::ranges::move(FillGradients(in, first, run.Widths(weights), row_shape, x.options(), how),
                        &gradients[first]);
    };
    fill(1 + run.first, {rows.size(1)}, [&](const at::Tensor& target, bool adds) {
      Multiply(target, {{dy.t(), rows}}, kernels, adds ? target : at::Tensor());
    });
    fill(1 + count + run.first, {},
         [&](const at::Tensor& target, bool adds) { SumRows(dy, target, adds, kernels); });
  }
  if (in.wanted[0]) {
    gradients[0] = at::empty(x.sizes(), x.options());
    Multiply(gradients[0].view(rows.sizes()), terms, kernels);
  }
  return gradients;
}

Tensors LinearsInto(at::ScalarType dtype, const at::Tensor& x, const Tensors& weights,
                    const Tensors& biases, Kernels kernels) {
  const Tensors saved = Joined({x}, weights);
  return Differentiable(
      "Linear", Joined(saved, biases),
      Replay::Costly(weights.size(), [&] { return Matmuls(x, weights, biases, dtype, kernels); }),
      saved, [kernels](const Backward& in) { return LinearsBackward(in, kernels); });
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
  return LinearsInto(x.scalar_type(), x, weights, biases, kernels);
}

at::Tensor WideLinear(const at::Tensor& x, const at::Tensor& weight,
                      const std::function<at::Tensor(const at::Tensor&)>& prepare,
                      Kernels kernels) {
  const Operand operand{x.device(), x.scalar_type(), x.size(-1)};
  if (Choose(Op::kMatmul, kernels, operand) == Form::kCublas) {
    return LinearsInto(at::kFloat, x, {prepare(weight)}, Tensors(1), kernels)[0];
  }
  return Linear(Widened(x), prepare(Widened(weight)), {}, kernels);
}

}  // namespace tessera::ops
