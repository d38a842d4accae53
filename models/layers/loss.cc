#include "models/layers/loss.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "autograd/collectives.h"
#include "autograd/differentiable.h"
#include "autograd/ops/product.h"

namespace tessera {
namespace {

// Each is [tokens].
struct Entropies {
  at::Tensor losses;
  at::Tensor logsumexp;
  at::Tensor ignored;
};

Entropies EntropiesOf(const at::Tensor& logits, const at::Tensor& targets, int64_t vocab_size,
                      const Group& group, Kernels kernels) {
  const at::Tensor ignored = targets.eq(kIgnoredTarget);
  at::_assert_async((ignored | (targets.ge(0) & targets.lt(vocab_size))).all(),
                    "A target is outside the vocabulary");
  const at::Tensor local =
      ops::SoftmaxStatistics(logits, targets - group.LocalRange(vocab_size).begin, kernels);
  const at::Tensor all = Gather(local.unsqueeze(0), 0, group.size(), group);  // [tp, tokens, 2]
  const at::Tensor logsumexp = all.select(2, 0).logsumexp(0);
  return {(logsumexp - all.select(2, 1).sum(0)).masked_fill(ignored, 0), logsumexp, ignored};
}

// What is saved are the gradients of the sum.
Tensors ScaleGradients(const Backward& in) {
  // On a GPU, a factor with no dim would be rounded to bfloat16 first.
  const at::Tensor factor = in.grads[0].is_cpu() ? in.grads[0] : in.grads[0].view(1);
  Tensors gradients(2);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!in.wanted[i]) continue;
    auto place = in.PlaceFor(i);
    if (!place) {
      gradients[i] = at::empty_like(in.saved[i]);
      at::mul_out(gradients[i], in.saved[i], factor);
    } else if (place->adds) {
      place->tensor.addcmul_(in.saved[i], factor);
    } else {
      at::mul_out(place->tensor, in.saved[i], factor);
    }
  }
  return gradients;
}

}  // namespace

int64_t CountTargets(const at::Tensor& targets) {
  return targets.ne(kIgnoredTarget).sum().item<int64_t>();
}

at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group, Kernels kernels) {
  const Range own = group.LocalRange(vocab_size);
  TORCH_CHECK(
      logits.size(-1) == own.size() && logits.sizes().slice(0, logits.dim() - 1) == targets.sizes(),
      "Logits of shape ", logits.sizes(), " do not go with targets of shape ", targets.sizes(),
      " and ", own.size(), " of ", vocab_size, " classes");
  return EntropiesOf(logits.reshape({targets.numel(), own.size()}), targets.reshape(-1), vocab_size,
                     group, kernels)
      .losses.view(targets.sizes());
}

ChunkedLoss ChunkedCrossEntropy(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& targets, int64_t vocab_size, const Group& group,
                                int64_t chunk, Kernels kernels) {
  const Range own = group.LocalRange(vocab_size);
  TORCH_CHECK(weight.sizes().equals({own.size(), x.size(-1)}) &&
                  x.sizes().slice(0, x.dim() - 1) == targets.sizes() && chunk > 0,
              "An input of shape ", x.sizes(), " and a weight of shape ", weight.sizes(),
              " do not go with targets of shape ", targets.sizes(), ", ", own.size(), " of ",
              vocab_size, " classes and chunks of ", chunk);
  const at::TensorOptions wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
  const auto wants = [](const at::Tensor& t) {
    return at::GradMode::is_enabled() && t.requires_grad();
  };
  const int64_t tokens = targets.numel();
  const at::Tensor dx = wants(x) ? at::empty(x.sizes(), x.options()) : at::Tensor();
  const at::Tensor dweight = wants(weight) ? at::empty(weight.sizes(), wide) : at::Tensor();
  if (dweight.defined() && tokens == 0) dweight.zero_();
  const at::Tensor each = at::empty({tokens}, wide);
  const at::Tensor rows = x.detach().reshape({tokens, x.size(-1)});
  const at::Tensor table = weight.detach();
  for (const Range range : Chunks({0, tokens}, chunk)) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, range.begin, range.end); };
    const at::Tensor logits = at::empty({range.size(), own.size()}, x.options());
    ops::Multiply(logits, {{part(rows), table.t()}}, kernels);
    const at::Tensor chosen = part(targets.reshape(-1));
    const Entropies found = EntropiesOf(logits, chosen, vocab_size, group, kernels);
    part(each).copy_(found.losses);
    if (!dx.defined() && !dweight.defined()) continue;
    ops::CrossEntropyGradientInPlace(logits, chosen - own.begin, found.logsumexp,
                                     found.ignored.logical_not().to(wide), kernels);
    if (dx.defined()) ops::Multiply(part(dx.view(rows.sizes())), {{logits, table}}, kernels);
    if (!dweight.defined()) continue;
    ops::Multiply(dweight, {{logits.t(), part(rows)}}, kernels,
                  range.begin > 0 ? dweight : at::Tensor());
  }
  return {each.view(targets.sizes()),
          Differentiable("ChunkedCrossEntropy", {x, weight}, {each.sum()}, {dx, dweight},
                         ScaleGradients)[0]};
}

std::optional<int64_t> LossChunk(int64_t tokens, int64_t dim, int64_t classes) {
  // Each chunk reads the weight and adds to its gradient, which fewer tokens would not pay for.
  constexpr int64_t kFewestTokens = 512;
  constexpr int64_t kFewestLogits = 1 << 22;
  const int64_t most =
      std::max({kFewestTokens, dim / 2, kFewestLogits / std::max<int64_t>(classes, 1)});
  // Whole, the logits and their gradient take 4 bytes or more a token and class.
  if (tokens <= dim + most) return std::nullopt;
  return CeilDiv(tokens, CeilDiv(tokens, most));
}

}  // namespace tessera
