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

// The low-rank updates of some of the layers that share an input. One matmul applies all their `a`
// factors, and its result, the hidden features, has each update's columns in turn.
class Updates {
 public:
  explicit Updates(const std::vector<LowRank>& updates) {
    for (size_t i = 0; i < updates.size(); ++i) {
      if (!updates[i].defined()) continue;
      layers_.push_back(i);
      ranks_.push_back(updates[i].a.size(0));
      scales_.push_back(updates[i].scale);
    }
  }

  size_t size() const { return layers_.size(); }

  Tensors Factors(const std::vector<LowRank>& updates, at::Tensor LowRank::* factor) const {
    Tensors factors;
    for (const size_t layer : layers_) factors.push_back(updates[layer].*factor);
    return factors;
  }

  // Adds the updates to the layers' `products`. Returns the scaled hidden features.
  at::Tensor AddTo(const Tensors& products, const at::Tensor& rows, const at::Tensor& all_a,
                   const Tensors& bs, Kernels kernels) const {
    const at::NoGradGuard no_grad;
    at::Tensor hidden = at::empty({rows.size(0), all_a.size(0)}, rows.options());
    Multiply(hidden, {{rows, all_a.t()}}, kernels);
    const Tensors parts = hidden.split_with_sizes(ranks_, 1);
    for (size_t i = 0; i < size(); ++i) {
      const at::Tensor target = products[layers_[i]].view({rows.size(0), bs[i].size(0)});
      Multiply(target, {{parts[i].mul_(scales_[i]), bs[i].t()}}, kernels, target);
    }
    return hidden;
  }

  // Sets the factors' `gradients`, which are the last ones, and returns the updates' term of the
  // input's gradient. `saved` has the hidden features, all `a` factors as one, and each `b`.
  Terms::value_type Backpropagate(const Backward& in, std::span<const at::Tensor> saved,
                                  const at::Tensor& rows, const Tensors& grads, Tensors& gradients,
                                  Kernels kernels) const {
    const size_t first_a = gradients.size() - 2 * size();
    const at::Tensor dhidden = at::empty_like(saved[0]);
    const Tensors hidden = saved[0].split_with_sizes(ranks_, 1);
    const Tensors dparts = dhidden.split_with_sizes(ranks_, 1);
    for (size_t i = 0; i < size(); ++i) {
      const at::Tensor& dy = grads[layers_[i]];
      Multiply(dparts[i], {{dy, saved[2 + i]}}, kernels);
      dparts[i].mul_(scales_[i]);
      const size_t b = first_a + size() + i;
      gradients[b] = GradientOf(in, b, dy.t(), hidden[i], kernels);
    }
    const auto fill = [&](const at::Tensor& target, bool adds) {
      Multiply(target, {{dhidden.t(), rows}}, kernels, adds ? target : at::Tensor());
    };
    const at::TensorOptions wide = rows.options().dtype(at::toOpMathType(rows.scalar_type()));
    std::ranges::move(FillGradients(in, first_a, ranks_, {rows.size(1)}, wide, fill),
                      &gradients[first_a]);
    return {dhidden, saved[1]};
  }

 private:
  std::vector<size_t> layers_;
  std::vector<int64_t> ranks_;
  std::vector<double> scales_;
};

// The inputs are x, the weights, the biases, and the updates' `a` and then `b` factors. Saved are
// x, the weights, and what the updates need.
Tensors LinearsBackward(const Backward& in, const Updates& updates, Kernels kernels) {
  const at::Tensor& x = in.saved[0];
  const at::Tensor rows = AsRows(x);
  const size_t count = in.grads.size();
  const auto weights = std::span(in.saved).subspan(1, count);
  Tensors grads;
  for (const at::Tensor& grad : in.grads) grads.push_back(AsRows(grad).to(x.dtype()));

  Tensors gradients(in.wanted.size());
  Terms terms;
  const auto joins = [&](size_t i) { return IsBeside(grads[i - 1], grads[i]); };
  for (const Run& run : RunsOf(weights, kernels, joins)) {
    const at::Tensor dy = SideBySide(run.In(grads));
    terms.emplace_back(dy, Stacked(run.In(weights)));
    const std::vector<int64_t> widths = run.Widths(weights);
    const size_t weight = 1 + run.first;
    std::ranges::move(GradientsOf(in, weight, widths, dy.t(), rows, kernels), &gradients[weight]);
    const auto sum = [&](const at::Tensor& target, bool adds) {
      SumRows(dy, target, adds, kernels);
    };
    std::ranges::move(FillGradients(in, weight + count, widths, {}, x.options(), sum),
                      &gradients[weight + count]);
  }
  if (updates.size() > 0) {
    terms.push_back(updates.Backpropagate(in, std::span(in.saved).subspan(1 + count), rows, grads,
                                          gradients, kernels));
  }
  if (in.wanted[0]) {
    gradients[0] = at::empty(x.sizes(), x.options());
    Multiply(gradients[0].view(rows.sizes()), terms, kernels);
  }
  return gradients;
}

Tensors LinearsInto(at::ScalarType dtype, const at::Tensor& x, const Tensors& weights,
                    const Tensors& biases, Kernels kernels,
                    const std::vector<LowRank>& given = {}) {
  const Updates updates(given);
  const bool has_updates = updates.size() > 0;
  const Tensors as = updates.Factors(given, &LowRank::a);
  const Tensors bs = updates.Factors(given, &LowRank::b);
  at::Tensor all_a;
  if (has_updates) {
    const at::NoGradGuard no_grad;
    all_a = as.size() == 1 ? as[0] : at::cat(as);
  }
  Tensors results = Replay::Costly(weights.size() + (has_updates ? 1 : 0), [&] {
    Tensors products = Matmuls(x, weights, biases, dtype, kernels);
    if (has_updates) products.push_back(updates.AddTo(products, AsRows(x), all_a, bs, kernels));
    return products;
  });
  Tensors saved = Joined({x}, weights);
  const Tensors inputs = Joined(Joined(Joined(saved, biases), as), bs);
  if (has_updates) {
    saved = Joined(Joined(std::move(saved), {results.back(), all_a}), bs);
    results.pop_back();
  }
  return Differentiable("Linear", inputs, results, saved, [updates, kernels](const Backward& in) {
    return LinearsBackward(in, updates, kernels);
  });
}

}  // namespace

at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels) {
  return Linears(x, {weight}, {bias}, kernels)[0];
}

at::Tensor LowRankProduct(const at::Tensor& x, const LowRank& update, Kernels kernels) {
  return Linear(Linear(x, update.a, {}, kernels) * update.scale, update.b, {}, kernels);
}

Tensors Linears(const at::Tensor& x, const Tensors& weights, const Tensors& biases, Kernels kernels,
                const std::vector<LowRank>& updates) {
  TORCH_CHECK(!weights.empty() && biases.size() == weights.size(),
              "A linear layer needs a weight, and for each a bias that may be undefined");
  if (kernels == Kernels::kAten && !Replay::Keeps(Replay::Kind::kResult)) {
    Tensors products;
    for (size_t i = 0; i < weights.size(); ++i) {
      products.push_back(at::linear(x, weights[i], biases[i]));
      if (updates.empty() || !updates[i].defined()) continue;
      products[i] = products[i] + LowRankProduct(x, updates[i], kernels);
    }
    return products;
  }
  return LinearsInto(x.scalar_type(), x, weights, biases, kernels, updates);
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
