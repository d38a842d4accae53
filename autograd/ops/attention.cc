#include <ATen/ATen.h>

#include <limits>
#include <optional>

#include "autograd/differentiable.h"
#include "autograd/ops/dispatch.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {
namespace {

// Between our [batch, sequence, heads, head_dim] and ATen's order.
at::Tensor Swapped(const at::Tensor& x) { return x.transpose(1, 2); }

at::Tensor ForFlash(const at::Tensor& x) { return Swapped(Widened(Dense(x))); }

std::optional<at::Tensor> IfDefined(const at::Tensor& x) {
  return x.defined() ? std::optional(x) : std::nullopt;
}

Tensors FlashBackward(const Backward& in) {
  const auto [dquery, dkey, dvalue] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      ForFlash(in.grads[0]), ForFlash(in.saved[0]), ForFlash(in.saved[1]), ForFlash(in.saved[2]),
      ForFlash(in.saved[3]), /*logsumexp=*/in.saved[4], /*dropout_p=*/0, /*is_causal=*/true,
      IfDefined(in.saved[5]));
  return {Swapped(dquery), Swapped(dkey), Swapped(dvalue)};
}

}  // namespace

at::Tensor CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           Kernels kernels, const at::Tensor& mask) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && key.sizes() == value.sizes() &&
                  key.size(0) == query.size(0) && key.size(1) == query.size(1) &&
                  key.size(3) == query.size(3) && key.size(2) > 0 &&
                  query.size(2) % key.size(2) == 0,
              "Attention cannot use queries ", query.sizes(), " with keys ", key.sizes(),
              " and values ", value.sizes());
  // An empty batch must still reach all three in backward, or this rank would skip collectives.
  if (query.numel() == 0) return query + key.sum() + value.sum();
  if (const int64_t shares = query.size(2) / key.size(2);
      kernels == Kernels::kFast && query.is_cuda() &&
      (query.scalar_type() == at::kFloat || mask.defined()) && shares > 1) {
    // On a GPU only flash attention shares KV heads, and it takes no float32 and no mask. The
    // fallback would hold all the logits.
    return CausalAttention(query, key.repeat_interleave(shares, 2),
                           value.repeat_interleave(shares, 2), kernels, mask);
  }
  if (!UsesKernel(kernels, query) || (query.scalar_type() == at::kFloat && !mask.defined())) {
    return Swapped(at::scaled_dot_product_attention(
        Swapped(query), Swapped(key), Swapped(value), IfDefined(mask), /*dropout_p=*/0,
        /*is_causal=*/!mask.defined(), /*scale=*/{}, /*enable_gqa=*/key.size(2) != query.size(2)));
  }
  // Up to some hundreds of tokens, libtorch's CPU kernel is faster in float32 than in bfloat16.
  // Only bfloat16 is saved. Called directly, it skips the upper triangle also under a mask.
  const auto [mixed, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      ForFlash(query), ForFlash(key), ForFlash(value), /*dropout_p=*/0, /*is_causal=*/true,
      IfDefined(mask));
  const at::Tensor y = Swapped(mixed).to(query.dtype());
  return Differentiable("CausalAttention", {query, key, value}, {y},
                        {query, key, value, y, logsumexp, mask}, FlashBackward)[0];
}

at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels) {
  const at::Tensor index = at::arange(reach.size(1), reach.options());
  const at::Tensor hidden =
      index.lt((index - reach).unsqueeze(2)).logical_or_(index.gt(index.unsqueeze(1))).unsqueeze(1);
  return at::zeros(hidden.sizes(),
                   UsesKernel(kernels, like) ? like.options().dtype(at::kFloat) : like.options())
      .masked_fill_(hidden, -std::numeric_limits<double>::infinity());
}

}  // namespace tessera::ops
