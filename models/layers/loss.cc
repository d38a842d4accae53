#include "models/layers/loss.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "autograd/collectives.h"
#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/matmul.h"
#include "parallel/range.h"

namespace tessera {
namespace {

// Each is [tokens].
struct Entropies {
  at::Tensor ZLosses() const { return logsumexp.square().masked_fill(ignored, 0); }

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

at::Tensor IsLikeliest(const at::Tensor& logits, const at::Tensor& targets, int64_t vocab_size,
                       const Group& group) {
  const Range own = group.LocalRange(vocab_size);
  const at::TensorOptions exact = logits.options().dtype(at::kDouble);
  // The largest of this rank's logits, and its token.
  at::Tensor best = at::full(Resized(logits.sizes(), logits.dim() - 1, 2),
                             -std::numeric_limits<double>::infinity(), exact);
  if (own.size() > 0) {
    const auto [values, indices] = logits.detach().max(-1);
    best = at::stack({values.to(exact), (indices + own.begin).to(exact)}, -1);
  }
  const at::Tensor all = Gather(best.unsqueeze(0), 0, group.size(), group);
  const at::Tensor winners = std::get<1>(all.select(-1, 0).max(0, /*keepdim=*/true));
  return all.select(-1, 1).gather(0, winners).squeeze(0).eq(targets);
}

// Returns the losses, and overwrites the logits with their gradient. With a `z_loss_weight`, that
// includes the z-loss's gradient, and the result is complete.
Entropies LossesAndGradient(const at::Tensor& logits, const at::Tensor& targets, int64_t vocab_size,
                            const Group& group, Kernels kernels, double z_loss_weight) {
  if (group.size() == 1 && z_loss_weight == 0) {
    return {ops::CrossEntropyInPlace(logits, targets, kernels)};
  }
  Entropies found = EntropiesOf(logits, targets, vocab_size, group, kernels);
  const at::Tensor own = targets - group.LocalRange(vocab_size).begin;
  const at::Tensor counted = found.ignored.logical_not().to(found.losses.dtype());
  if (z_loss_weight == 0) {
    ops::CrossEntropyGradientInPlace(logits, own, found.logsumexp, counted, kernels);
    return found;
  }
  // The z-loss adds `extra` times the softmax. The kernel scales the target's -1 along with the
  // softmax, which is then taken back.
  const at::Tensor extra = found.logsumexp * counted * (2 * z_loss_weight);
  ops::CrossEntropyGradientInPlace(logits, own, found.logsumexp, counted + extra, kernels);
  if (logits.size(1) == 0) return found;
  const at::Tensor places = own.clamp(0, logits.size(1) - 1);
  logits.scatter_add_(1, places.unsqueeze(1),
                      (extra * places.eq(own)).to(logits.dtype()).unsqueeze(1));
  return found;
}

Entropies CheckedEntropiesOf(const at::Tensor& logits, const at::Tensor& targets,
                             int64_t vocab_size, const Group& group, Kernels kernels) {
  const Range own = group.LocalRange(vocab_size);
  TORCH_CHECK(
      logits.size(-1) == own.size() && logits.sizes().slice(0, logits.dim() - 1) == targets.sizes(),
      "Logits of shape ", logits.sizes(), " do not go with targets of shape ", targets.sizes(),
      " and ", own.size(), " of ", vocab_size, " classes");
  CheckTargets(targets, vocab_size);
  return EntropiesOf(logits.reshape({targets.numel(), own.size()}), targets.reshape(-1), vocab_size,
                     group, kernels);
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

// One pass over the logits of an output layer, a chunk of tokens at a time.
struct ChunkedPass {
  struct Wants {
    bool dx = false;
    bool dweight = false;
    LossExtras extras;
    at::Tensor factors;  // If defined, the gradients are of the losses times these.
  };

  // Each is undefined unless it is wanted, and has a first dim of tokens, except `dweight`.
  struct Results {
    at::Tensor each;
    at::Tensor hits;
    at::Tensor z_losses;
    at::Tensor dx;
    at::Tensor dweight;
  };

  Results Run(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& targets,
              Wants wants) const {
    TORCH_CHECK(weight.sizes().equals({group.LocalRange(vocab_size).size(), x.size(-1)}) &&
                    x.sizes().slice(0, x.dim() - 1) == targets.sizes() && chunk > 0,
                "An input of shape ", x.sizes(), " and a weight of shape ", weight.sizes(),
                " do not go with targets of shape ", targets.sizes(), ", ",
                group.LocalRange(vocab_size).size(), " of ", vocab_size, " classes and chunks of ",
                chunk);
    CheckTargets(targets, vocab_size);
    const at::Tensor rows = x.detach().reshape({targets.numel(), x.size(-1)});
    const at::Tensor ids = targets.reshape(-1);
    if (wants.factors.defined()) wants.factors = wants.factors.reshape({ids.numel(), 1});
    // A GPU's host would have to wait to learn how many targets there are.
    if (!ids.is_cpu() || CountTargets(ids) == ids.numel()) {
      return OverRows(rows, weight.detach(), ids, wants);
    }
    const at::Tensor kept = ids.ne(kIgnoredTarget).nonzero().squeeze(1);
    if (wants.factors.defined()) wants.factors = wants.factors.index_select(0, kept);
    Results results =
        OverRows(rows.index_select(0, kept), weight.detach(), ids.index_select(0, kept), wants);
    for (at::Tensor* const some : {&results.each, &results.hits, &results.z_losses, &results.dx}) {
      if (!some->defined()) continue;
      *some = at::zeros(Resized(some->sizes(), 0, ids.numel()), some->options())
                  .index_copy_(0, kept, *some);
    }
    return results;
  }

  static Results Allocate(const at::Tensor& rows, const at::Tensor& table, const Wants& wants) {
    const at::TensorOptions wide = rows.options().dtype(at::toOpMathType(rows.scalar_type()));
    const int64_t tokens = rows.size(0);
    Results out{.each = at::empty({tokens}, wide)};
    const auto [wants_hits, z_loss_weight] = wants.extras;
    if (wants_hits) out.hits = at::empty({tokens}, wide.dtype(at::kBool));
    if (z_loss_weight > 0) out.z_losses = at::empty({tokens}, wide);
    if (wants.dx) out.dx = at::empty(rows.sizes(), rows.options());
    if (wants.dweight) out.dweight = at::empty(table.sizes(), wide);
    if (wants.dweight && tokens == 0) out.dweight.zero_();
    return out;
  }

  Results OverRows(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& targets,
                   const Wants& wants) const {
    const int64_t tokens = rows.size(0);
    const int64_t classes = weight.size(0);
    // Rows of zeros give logits of 0, which the loss leaves out.
    const int64_t padding = PaddedClasses(classes, rows.device()) - classes;
    const at::Tensor table =
        padding == 0 ? weight : at::constant_pad_nd(weight, {0, 0, 0, padding});
    Results out = Allocate(rows, table, wants);
    const auto [wants_hits, z_loss_weight] = wants.extras;
    const at::Tensor scaled =
        wants.dweight && wants.factors.defined() ? (rows * wants.factors).to(rows.dtype()) : rows;
    for (const Range range : Chunks({0, tokens}, chunk)) {
      const auto part = [&](const at::Tensor& all) { return all.slice(0, range.begin, range.end); };
      const at::Tensor logits = at::empty({range.size(), table.size(0)}, rows.options());
      ops::Multiply(logits, {{part(rows), table.t()}}, kernels);
      const at::Tensor real = logits.narrow(1, 0, classes);
      if (wants_hits) part(out.hits).copy_(IsLikeliest(real, part(targets), vocab_size, group));
      const Entropies found =
          wants.dx || wants.dweight
              ? LossesAndGradient(real, part(targets), vocab_size, group, kernels, z_loss_weight)
              : EntropiesOf(real, part(targets), vocab_size, group, kernels);
      part(out.each).copy_(found.losses);
      if (z_loss_weight > 0) part(out.z_losses).copy_(found.ZLosses());
      if (wants.dx) ops::Multiply(part(out.dx), {{logits, table}}, kernels);
      if (!wants.dweight) continue;
      ops::Multiply(out.dweight, {{logits.t(), part(scaled)}}, kernels,
                    range.begin > 0 ? out.dweight : at::Tensor());
    }
    if (wants.dx && wants.factors.defined()) out.dx.mul_(wants.factors);
    if (wants.dweight) out.dweight = out.dweight.narrow(0, 0, classes);
    return out;
  }

  int64_t vocab_size;
  Group group;
  int64_t chunk;
  Kernels kernels;
};

at::Tensor ShapedAs(const at::Tensor& x, const at::Tensor& like) {
  return x.defined() ? x.view(like.sizes()) : x;
}

}  // namespace

int64_t CountTargets(const at::Tensor& targets) {
  return targets.ne(kIgnoredTarget).sum().item<int64_t>();
}

at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group, Kernels kernels) {
  return CheckedEntropiesOf(logits, targets, vocab_size, group, kernels)
      .losses.view(targets.sizes());
}

SummedLoss SummedCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                              int64_t vocab_size, const Group& group, Kernels kernels,
                              const LossExtras& extras) {
  const Entropies found = CheckedEntropiesOf(logits, targets, vocab_size, group, kernels);
  SummedLoss loss{ShapedAs(found.losses.detach(), targets), found.losses.sum()};
  if (extras.hits) loss.hits = IsLikeliest(logits, targets, vocab_size, group);
  if (extras.z_loss_weight > 0) {
    const at::Tensor z_losses = found.ZLosses();
    loss.z_losses = ShapedAs(z_losses.detach(), targets);
    loss.sum = loss.sum.add(z_losses.sum(), extras.z_loss_weight);
  }
  return loss;
}

SummedLoss ChunkedCrossEntropy(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& targets, int64_t vocab_size, const Group& group,
                               int64_t chunk, Kernels kernels, const LossExtras& extras) {
  const auto wants = [](const at::Tensor& t) {
    return at::GradMode::is_enabled() && t.requires_grad();
  };
  const auto [each, hits, z_losses, dx, dweight] =
      ChunkedPass{vocab_size, group, chunk, kernels}.Run(x, weight, targets,
                                                         {wants(x), wants(weight), extras});
  const at::Tensor sum = each.sum();
  if (z_losses.defined()) sum.add_(z_losses.sum(), extras.z_loss_weight);
  return {ShapedAs(each, targets),
          Differentiable("ChunkedCrossEntropy", {x, weight}, {sum}, {ShapedAs(dx, x), dweight},
                         [kernels](const Backward& in) { return ScaleGradients(in, kernels); })[0],
          ShapedAs(hits, targets), ShapedAs(z_losses, targets)};
}

at::Tensor ChunkedTokenLosses(const at::Tensor& x, const at::Tensor& weight,
                              const at::Tensor& targets, int64_t vocab_size, const Group& group,
                              int64_t chunk, Kernels kernels) {
  const ChunkedPass pass{vocab_size, group, chunk, kernels};
  const auto backward = [pass](const Backward& in) {
    const ChunkedPass::Results results =
        pass.Run(in.saved[0], in.saved[1], in.saved[2],
                 {.dx = in.wanted[0], .dweight = in.wanted[1], .factors = in.grads[0]});
    Tensors gradients = {ShapedAs(results.dx, in.saved[0]), results.dweight};
    if (const auto place = in.wanted[1] ? in.PlaceFor(1) : std::nullopt) {
      ops::Accumulate(std::exchange(gradients[1], {}), {}, place->tensor, place->adds,
                      pass.kernels);
    }
    return gradients;
  };
  return Differentiable("ChunkedTokenLosses", {x, weight},
                        {ShapedAs(pass.Run(x, weight, targets, {}).each, targets)},
                        {x, weight, targets}, backward)[0];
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
