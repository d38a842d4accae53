// Expert routing, and the permutation of tokens to the experts and back.
#include <ATen/ATen.h>

#include <tuple>

#include "autograd/differentiable.h"
#include "autograd/ops/experts.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"

namespace tessera::ops {
namespace {

// `saved` holds the probabilities, the choices and the gates.
gpu::Routing RoutingOf(const Tensors& saved) {
  const int64_t experts = saved[0].size(-1);
  return {saved[0].numel() / experts,          static_cast<int>(experts),
          static_cast<int>(saved[1].size(-1)), DataOf<float>(saved[0]),
          DataOf<int64_t>(saved[1]),           DataOf<float>(saved[2])};
}

Tensors RouteBackward(const Backward& in) {
  const at::Tensor dprobabilities = Dense(in.grads[0]);
  const at::Tensor dgates = Dense(in.grads[1]);
  const at::Tensor dlogits = at::empty_like(dprobabilities);
  Launch(gpu::RouteBackward{RoutingOf(in.saved), DataOf<float>(dprobabilities),
                            DataOf<float>(dgates), DataOf<float>(dlogits)},
         {dprobabilities, in.saved[0], dlogits, dgates});
  return {dlogits};
}

gpu::Copies CopiesOf(const at::Tensor& tokens, const at::Tensor& rows, const at::Tensor& places,
                     const at::Tensor& weights) {
  return {MatrixOf(tokens), MatrixOf(rows), DataOf<int64_t>(places), DataOf<float>(weights),
          static_cast<int>(places.numel() / tokens.size(0))};
}

// Sums each of `count` tokens' rows of `source`. `weights` may be undefined, here and in Scattered.
at::Tensor Gathered(const at::Tensor& source, const at::Tensor& places, const at::Tensor& weights,
                    int64_t count) {
  const at::Tensor rows = AsRows(source);
  at::Tensor tokens = at::empty({count, rows.size(1)}, rows.options());
  Launch(gpu::GatherRows{CopiesOf(tokens, rows, places, weights)}, {rows, tokens, places, weights});
  return tokens;
}

// Copies each token to its rows. Returns the rows and, if `others` is defined, each token's dot
// products with its rows of `others`.
Tensors Scattered(const at::Tensor& source, const at::Tensor& places, const at::Tensor& weights,
                  const at::Tensor& others) {
  const at::Tensor tokens = AsRows(source);
  const at::Tensor rows = at::empty({places.numel(), tokens.size(1)}, tokens.options());
  const at::Tensor dots = others.defined() ? at::empty_like(weights) : at::Tensor();
  Launch(gpu::ScatterRows{CopiesOf(tokens, rows, places, weights), RowsOf(others),
                          DataOf<float>(dots)},
         {tokens, rows, places, weights, others});
  return {rows, dots};
}

}  // namespace

Routing Route(const at::Tensor& logits, int64_t top_k, const at::Tensor& choices, Kernels kernels) {
  if (Choose(Op::kRouting, kernels, logits) == Form::kReference || top_k > gpu::kMaxTopK) {
    const at::Tensor probabilities = logits.softmax(-1);
    const auto [best, chosen] = choices.defined()
                                    ? std::tuple(probabilities.gather(-1, choices), choices)
                                    : probabilities.topk(top_k);
    return {probabilities, chosen, best / best.sum(-1, /*keepdim=*/true)};
  }
  const at::Tensor input = Dense(logits);
  const at::Tensor gates =
      at::empty(Resized(logits.sizes(), logits.dim() - 1, top_k), input.options());
  const Tensors saved = {at::empty_like(input),
                         choices.defined() ? Dense(choices) : at::empty_like(gates, at::kLong),
                         gates};
  Launch(gpu::Route{DataOf<float>(input), choices.defined(), RoutingOf(saved)},
         {input, saved[0], saved[1], gates});
  const Tensors results =
      Differentiable("Route", {logits}, {saved[0], gates}, saved, RouteBackward);
  return {results[0], saved[1], results[1]};
}

// Backward is a gather too. A scatter-add would, on a GPU, sum the copies in no fixed order.
at::Tensor Permute(const at::Tensor& x, const Permutation& order, int64_t copies, Kernels kernels) {
  if (Choose(Op::kPermutation, kernels, x) == Form::kGpuKernel) {
    const auto backward = [count = x.size(0)](const Backward& in) {
      return Tensors{Gathered(in.grads[0], in.saved[0], {}, count)};
    };
    return Differentiable("Permute", {x}, {Scattered(x, order.places, {}, {})[0]}, {order.places},
                          backward)[0];
  }
  const at::Tensor picked =
      x.detach().index_select(0, copies == 1 ? order.sources : order.sources.floor_divide(copies));
  return Differentiable("Permute", {x}, {picked}, {order.places}, [copies](const Backward& in) {
    const at::Tensor back = in.grads[0].index_select(0, in.saved[0]);
    return Tensors{copies == 1 ? back : back.unflatten(0, {back.size(0) / copies, copies}).sum(1)};
  })[0];
}

at::Tensor Combine(const at::Tensor& rows, const Permutation& order, const at::Tensor& gates,
                   Kernels kernels) {
  if (Choose(Op::kPermutation, kernels, rows) == Form::kReference) {
    const at::Tensor copies =
        Permute(rows, order.Inverse(), 1, kernels).unflatten(0, gates.sizes());
    return (copies * gates.unsqueeze(-1)).sum(1).to(rows.dtype());
  }
  const Tensors saved = {order.places, Dense(gates).to(at::kFloat), AsRows(rows)};
  return Differentiable("Combine", {rows, gates},
                        {Gathered(saved[2], saved[0], saved[1], gates.size(0))}, saved,
                        [](const Backward& in) {
                          return Scattered(in.grads[0], in.saved[0], in.saved[1], in.saved[2]);
                        })[0];
}

}  // namespace tessera::ops
