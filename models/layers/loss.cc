#include "models/layers/loss.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "autograd/collectives.h"
#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/matmul.h"

namespace tessera {
namespace {

// Each is [tokens].
struct Entropies {
  at::Tensor losses;
  at::Tensor logsumexp;
  at::Tensor ignored;
};

void CheckTargets(const at::Tensor& targets, int64_t vocab_size) {
  at::_assert_async((targets.eq(kIgnoredTarget) | (targets.ge(0) & targets.lt(vocab_size))).all(),
                    "A target is outside the vocabulary");
}

Entropies EntropiesOf(const at::Tensor& logits, const at::Tensor& targets, int64_t vocab_size,
                      const Group& group, Kernels kernels) {
  const at::Tensor ignored = targets.eq(kIgnoredTarget);
  const at::Tensor local =
      ops::SoftmaxStatistics(logits, targets - group.LocalRange(vocab_size).begin, kernels);
  const at::Tensor all = Gather(local.unsqueeze(0), 0, group.size(), group);  // [tp, tokens, 2]
  const at::Tensor logsumexp = all.select(2, 0).logsumexp(0);
  return {(logsumexp - all.select(2, 1).sum(0)).masked_fill(ignored, 0), logsumexp, ignored};
}

// Returns the losses, and overwrites the logits with their gradient.
at::Tensor LossesAndGradient(const at::Tensor& logits, const at::Tensor& targets,
                             int64_t vocab_size, const Group& group, Kernels kernels) {
  if (group.size() == 1) return ops::CrossEntropyInPlace(logits, targets, kernels);
  const Entropies found = EntropiesOf(logits, targets, vocab_size, group, kernels);
  ops::CrossEntropyGradientInPlace(logits, targets - group.LocalRange(vocab_size).begin,
                                   found.logsumexp,
                                   found.ignored.logical_not().to(found.losses.dtype()), kernels);
  return found.losses;
}

// Forward saved the gradients of the summed loss, so backward only scales them.
Tensors ScaleGradients(const Backward& in, Kernels kernels) {
  Tensors gradients(2);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!in.wanted[i]) continue;
    const auto place = in.PlaceFor(i);
    if (!place) gradients[i] = at::empty_like(in.saved[i]);
    ops::Accumulate(in.saved[i], in.grads[0], place ? place->tensor : gradients[i],
                    place && place->adds, kernels);
  }
  return gradients;
}

// A GPU's fast matmuls need rows that are a multiple of 16 bytes long.
int64_t PaddedClasses(int64_t classes, at::Device device) {
  return ops::CapabilityOf(device) > 0 ? RoundUp(classes, gpu::kPackSize) : classes;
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
  CheckTargets(targets, vocab_size);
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
  // Rows of zeros give logits of 0, which the loss leaves out.
  const int64_t padding = PaddedClasses(own.size(), x.device()) - own.size();
  const at::Tensor table =
      padding == 0 ? weight.detach() : at::constant_pad_nd(weight.detach(), {0, 0, 0, padding});
  const at::Tensor dweight = wants(weight) ? at::empty(table.sizes(), wide) : at::Tensor();
  if (dweight.defined() && tokens == 0) dweight.zero_();
  const at::Tensor each = at::empty({tokens}, wide);
  const at::Tensor rows = x.detach().reshape({tokens, x.size(-1)});
  CheckTargets(targets, vocab_size);
  for (const Range range : Chunks({0, tokens}, chunk)) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, range.begin, range.end); };
    const at::Tensor logits = at::empty({range.size(), table.size(0)}, x.options());
    ops::Multiply(logits, {{part(rows), table.t()}}, kernels);
    const at::Tensor real = logits.narrow(1, 0, own.size());
    const at::Tensor chosen = part(targets.reshape(-1));
    part(each).copy_(dx.defined() || dweight.defined()
                         ? LossesAndGradient(real, chosen, vocab_size, group, kernels)
                         : EntropiesOf(real, chosen, vocab_size, group, kernels).losses);
    if (dx.defined()) ops::Multiply(part(dx.view(rows.sizes())), {{logits, table}}, kernels);
    if (!dweight.defined()) continue;
    ops::Multiply(dweight, {{logits.t(), part(rows)}}, kernels,
                  range.begin > 0 ? dweight : at::Tensor());
  }
  return {each.view(targets.sizes()),
          Differentiable("ChunkedCrossEntropy", {x, weight}, {each.sum()},
                         {dx, dweight.defined() ? dweight.narrow(0, 0, own.size()) : dweight},
                         [kernels](const Backward& in) { return ScaleGradients(in, kernels); })[0]};
}

std::optional<int64_t> LossChunk(int64_t tokens, int64_t dim, int64_t classes, at::Device device) {
  // Each chunk reads the weight and adds to its float32 gradient, and a smaller chunk would not
  // amortize that traffic. A GPU does far more arithmetic in the same time than a CPU does.
  const bool is_gpu = ops::CapabilityOf(device) > 0;
  const int64_t min_tokens = is_gpu ? 4096 : 512;
  const int64_t min_logits = is_gpu ? 1 << 28 : 1 << 22;
  const int64_t most = std::max({min_tokens, dim / 2, min_logits / std::max<int64_t>(classes, 1)});
  // Unchunked, the logits and their gradient take 4 bytes or more per token and class.
  const bool is_smaller_whole = tokens <= dim + std::min(most, tokens / 2);
  if (is_gpu ? is_smaller_whole && PaddedClasses(classes, device) == classes
             : tokens <= dim + most) {
    return std::nullopt;
  }
  return std::max<int64_t>(1, CeilDiv(tokens, std::max<int64_t>(1, CeilDiv(tokens, most))));
}

}  // namespace tessera
