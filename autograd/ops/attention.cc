#include <ATen/ATen.h>

#include <limits>
#include <optional>

#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernel_attention.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {
namespace {

// Between our [batch, sequence, heads, head_dim] and ATen's order.
at::Tensor Swapped(const at::Tensor& x) { return x.transpose(1, 2); }

// On Hopper libtorch chooses cuDNN, whose backward gives NaN at these lengths if there is a mask
// and all of a query's logits are below -88 (pytorch/pytorch#196678).
bool AvoidsCudnn(const at::Tensor& query, const at::Tensor& mask) {
  return query.is_cuda() && query.scalar_type() == at::kBFloat16 && mask.defined() &&
         query.size(1) % 128 == 64 && query.size(3) % 8 == 0;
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
      kernels == Kernels::kFast && Simulation::TypeOf(query) == at::kCUDA &&
      (query.scalar_type() == at::kFloat || mask.defined()) && shares > 1) {
    // On a GPU only flash attention shares KV heads, and it takes no float32 and no mask. The
    // fallback would hold all the logits.
    return CausalAttention(query, key.repeat_interleave(shares, 2),
                           value.repeat_interleave(shares, 2), kernels, mask);
  }
  // As a view, the values would keep the whole result of a fused product alive.
  const at::Tensor values = value.contiguous();
  if (kernels == Kernels::kFast && AvoidsCudnn(query, mask)) {
    return Swapped(std::get<0>(at::_scaled_dot_product_efficient_attention(
        Swapped(query.contiguous()), Swapped(key.contiguous()), Swapped(values),
        mask.expand({query.size(0), query.size(2), -1, -1}), /*compute_log_sumexp=*/true)));
  }
  const bool is_ours = UsesKernel(kernels, query);
  if (!is_ours && !StandsIn(query)) {
    return Swapped(at::scaled_dot_product_attention(
        Swapped(query), Swapped(key), Swapped(values),
        mask.defined() ? std::optional(mask) : std::nullopt, /*dropout_p=*/0,
        /*is_causal=*/!mask.defined(), /*scale=*/{}, /*enable_gqa=*/key.size(2) != query.size(2)));
  }
  TORCH_CHECK(!is_ours || !mask.defined() ||
                  (mask.dim() == 2 && mask.size(1) == query.size(1) &&
                   (mask.size(0) == 1 || mask.size(0) == query.size(0))),
              "Queries ", query.sizes(), " cannot use a mask of shape ", mask.sizes());
  return KernelAttention(
             query.unsqueeze(1), key.unsqueeze(1), values.unsqueeze(1),
             {.is_causal = is_ours || !mask.defined(), .reach = is_ours ? mask : at::Tensor()})
      .squeeze(1);
}

at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels) {
  if (HasKernel(kernels, like)) return reach;
  const at::Tensor index = at::arange(reach.size(1), reach.options());
  const at::Tensor hidden =
      index.lt((index - reach).unsqueeze(2)).logical_or_(index.gt(index.unsqueeze(1))).unsqueeze(1);
  return at::zeros(hidden.sizes(), like.options())
      .masked_fill_(hidden, -std::numeric_limits<double>::infinity());
}

}  // namespace tessera::ops
