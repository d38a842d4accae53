// Causal attention by libtorch's backends. Each is called directly, because libtorch's own choice
// among them depends on the versions of its libraries.
#include "autograd/ops/gpu_attention.h"

#include <ATen/ATen.h>

#include <optional>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"

namespace tessera::ops {
namespace {

// Returns `x` contiguous and aligned as the backends require, copying it if needed.
at::Tensor Aligned(const at::Tensor& x) {
  return x.storage_offset() % gpu::kPackSize == 0 ? x.contiguous()
                                                  : x.clone(at::MemoryFormat::Contiguous);
}

AttentionResult ByCudnn(const AttentionArguments& in) {
  const auto results = at::_scaled_dot_product_cudnn_attention(
      SwapHeadsAndSequence(in.query), SwapHeadsAndSequence(in.key), SwapHeadsAndSequence(in.value),
      /*attn_bias=*/{},
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, /*is_causal=*/true,
      /*return_debug_mask=*/false, in.scale);
  const at::Tensor& y = std::get<0>(results);
  // libtorch reuses a backward's plan whatever the strides of the gradient, so those must not vary.
  const auto densely = [](const Backward& back) { return Tensors{Aligned(back.grads[0])}; };
  const at::Tensor output = SwapHeadsAndSequence(y);
  return {Differentiable("DenseGradient", {output}, {output}, {}, densely)[0],
          std::get<1>(results).reshape(y.sizes().slice(0, 3))};
}

AttentionResult ByFlash(const AttentionArguments& in) {
  const Visibility& seen = in.visibility;
  const bool is_packed = seen.offsets.defined();
  const auto rows = [&](const at::Tensor& x) { return is_packed ? x.flatten(0, 1) : x; };
  const auto offsets = is_packed ? std::optional(seen.offsets) : std::nullopt;
  const int64_t longest = is_packed ? seen.longest : in.query.size(1);
  const auto if_window = [&](int64_t keys) {
    return seen.window > 0 ? std::optional(keys) : std::nullopt;
  };
  const auto results = at::_flash_attention_forward(
      rows(in.query), rows(in.key), rows(in.value), offsets, offsets, longest, longest,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, in.scale,
      /*window_size_left=*/if_window(seen.window - 1), /*window_size_right=*/if_window(0));
  const at::Tensor& logsumexp = std::get<1>(results);  // If packed, [heads, tokens].
  return {
      std::get<0>(results).view(in.query.sizes()),
      is_packed ? logsumexp.unflatten(1, in.query.sizes().slice(0, 2)).transpose(0, 1) : logsumexp};
}

AttentionResult ByMemoryEfficient(const AttentionArguments& in) {
  const at::Tensor& mask = in.visibility.mask;
  const auto results = at::_scaled_dot_product_efficient_attention(
      SwapHeadsAndSequence(in.query), SwapHeadsAndSequence(in.key), SwapHeadsAndSequence(in.value),
      mask.defined() ? std::optional(mask.expand({in.query.size(0), in.query.size(2), -1, -1}))
                     : std::nullopt,
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, /*is_causal=*/!mask.defined(), in.scale);
  return {SwapHeadsAndSequence(std::get<0>(results)),
          std::get<1>(results).narrow(2, 0, in.query.size(1))};
}

// The mean number of keys computed per query. A partly masked tile is computed in full.
double KeysComputed(const Visibility& seen, int64_t sequence_length) {
  constexpr double kHalfTile = 64;
  const auto length = static_cast<double>(sequence_length);
  if (seen.mask.defined()) return length;
  return std::min(length,
                  seen.is_local() ? seen.mean_keys + 2 * kHalfTile : length / 2 + kHalfTile);
}

Cost::Kind RateOf(Form form) {
  if (form == Form::kCudnn) return Cost::Kind::kCudnnAttention;
  return form == Form::kFlash ? Cost::Kind::kFlashAttention : Cost::Kind::kAttention;
}

// The planner's model of the backends: it allocates, saves and costs what they do. Each backend
// accumulates the queries' gradient in float32, and computes key and value gradients per query head
// before summing them into the KV heads.
AttentionResult Simulated(Form form, const AttentionArguments& in) {
  const at::Tensor& query = in.query;
  const Visibility& seen = in.visibility;
  const double flops = 2 * static_cast<double>(query.numel()) * KeysComputed(seen, query.size(1));
  const Cost::Kind kind = RateOf(form);
  const at::Tensor y = at::empty_like(query);
  const at::Tensor logsumexp =
      at::empty({query.size(0), query.size(2), query.size(1)}, query.options().dtype(at::kFloat));
  Charge({query, in.key, in.value, y, seen.mask}, {kind, 2 * flops});
  const auto backward = [=](const Backward& back) {
    const at::Tensor& q = back.saved[0];
    const at::Tensor wide = at::empty(q.sizes(), q.options().dtype(at::kFloat));
    Tensors gradients = {at::empty_like(q), at::empty_like(q), at::empty_like(q)};
    Charge({back.grads[0], back.saved[3], wide});
    Charge({q, back.saved[1], back.saved[2], back.grads[0], wide, gradients[1], gradients[2],
            back.saved[5]},
           {kind, 5 * flops});
    Charge({wide, gradients[0]});
    for (size_t i = 1; i < 3 && q.size(2) != back.saved[1].size(2); ++i) {
      gradients[i] = gradients[i].unflatten(2, {back.saved[1].size(2), -1}).sum(3);
    }
    return gradients;
  };
  return {Differentiable("Attention", {query, in.key, in.value}, {y},
                         {query, in.key, in.value, y, logsumexp, seen.mask}, backward)[0],
          logsumexp};
}

}  // namespace

AttentionResult GpuAttention(Form form, const AttentionArguments& in) {
  CheckDevices({in.query, in.key, in.value, in.visibility.mask, in.visibility.offsets});
  // cuDNN and FlashAttention support grouped-query attention natively.
  const int64_t copies = form == Form::kMemoryEfficient ? in.query.size(2) / in.key.size(2) : 1;
  const auto heads = [&](const at::Tensor& x) {
    return copies > 1 ? x.repeat_interleave(copies, 2) : Aligned(x);
  };
  const AttentionArguments ready{Aligned(in.query), heads(in.key), heads(in.value),
                                 in.visibility,     in.scale,      in.wants_logsumexp};
  if (IsSimulated(in.query)) return Simulated(form, ready);
  if (form == Form::kCudnn) return ByCudnn(ready);
  return form == Form::kFlash ? ByFlash(ready) : ByMemoryEfficient(ready);
}

}  // namespace tessera::ops
