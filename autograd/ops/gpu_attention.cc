// Causal attention by libtorch's backends. Each is called directly, because libtorch's own choice
// among them depends on the versions of its libraries.
#include "autograd/ops/gpu_attention.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <functional>
#include <optional>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "parallel/range.h"

namespace tessera::ops {
namespace {

// The forward of a backend, outside autograd.
struct BackendRun {
  at::Tensor output;     // [batch, sequence, heads, width]
  at::Tensor logsumexp;  // [batch, heads, sequence]: a view of `native_logsumexp`.
  at::Tensor native_logsumexp;
  // Gets the output's gradient, and the query, key, value, output, native_logsumexp and mask.
  std::function<Tensors(const at::Tensor&, const Tensors&)> backward;
};

Tensors HeadsFirst(Tensors tensors) {
  for (at::Tensor& x : tensors) x = SwapHeadsAndSequence(x);
  return tensors;
}

BackendRun ByCudnn(const AttentionArguments& in) {
  const Tensors qkv = HeadsFirst({in.query, in.key, in.value});
  const auto [y, logsumexp, starts_q, starts_k, max_q, max_k, seed, offset, unused] =
      at::_scaled_dot_product_cudnn_attention(qkv[0], qkv[1], qkv[2], /*attn_bias=*/{},
                                              /*compute_log_sumexp=*/true, /*dropout_p=*/0,
                                              in.is_causal, /*return_debug_mask=*/false, in.scale);
  const auto backward = [starts_q, starts_k, seed, offset, scale = in.scale,
                         is_causal = in.is_causal](const at::Tensor& dy, const Tensors& saved) {
    const Tensors x = HeadsFirst({dy, saved[0], saved[1], saved[2], saved[3]});
    const auto [dq, dk, dv] = at::_scaled_dot_product_cudnn_attention_backward(
        x[0], x[1], x[2], x[3], x[4], saved[4], seed, offset, /*attn_bias=*/{}, starts_q, starts_k,
        dy.size(1), saved[1].size(1), /*dropout_p=*/0, is_causal, scale);
    return HeadsFirst({dq, dk, dv});
  };
  return {SwapHeadsAndSequence(y), logsumexp.view(y.sizes().slice(0, 3)), logsumexp, backward};
}

BackendRun ByFlash(const AttentionArguments& in) {
  const Visibility& seen = in.visibility;
  const at::Tensor offsets = seen.offsets;
  const bool is_packed = offsets.defined();
  const auto rows = [=](const at::Tensor& x) { return is_packed ? x.flatten(0, 1) : x; };
  const auto if_packed = is_packed ? std::optional(offsets) : std::nullopt;
  const int64_t longest = is_packed ? seen.longest : in.query.size(1);
  const int64_t keys = is_packed ? seen.longest : in.key.size(1);
  const bool is_causal = in.is_causal;
  const auto left = seen.window > 0 ? std::optional(seen.window - 1) : std::nullopt;
  const auto right = seen.window > 0 && is_causal ? std::optional<int64_t>(0) : std::nullopt;
  const auto [y, logsumexp, rng_state, unused, no_mask] = at::_flash_attention_forward(
      rows(in.query), rows(in.key), rows(in.value), if_packed, if_packed, longest, keys,
      /*dropout_p=*/0, is_causal, /*return_debug_mask=*/false, in.scale, left, right);
  const auto backward = [=, scale = in.scale](const at::Tensor& dy, const Tensors& x) -> Tensors {
    const auto [dq, dk, dv] = at::_flash_attention_backward(
        rows(dy), rows(x[0]), rows(x[1]), rows(x[2]), rows(x[3]), x[4], offsets, offsets, longest,
        keys, /*dropout_p=*/0, is_causal, rng_state, unused, scale, left, right);
    return {dq.view(x[0].sizes()), dk.view(x[1].sizes()), dv.view(x[2].sizes())};
  };
  // If packed, the log-sum-exp is [heads, tokens].
  return {
      y.view(in.query.sizes()),
      is_packed ? logsumexp.unflatten(1, in.query.sizes().slice(0, 2)).transpose(0, 1) : logsumexp,
      logsumexp, backward};
}

BackendRun ByMemoryEfficient(const AttentionArguments& in) {
  const auto bias = [](const at::Tensor& mask, const at::Tensor& query) {
    return mask.defined() ? mask.expand({query.size(0), query.size(2), -1, -1}) : mask;
  };
  const at::Tensor& mask = in.visibility.mask;
  const bool is_causal = in.is_causal && !mask.defined();
  const Tensors qkv = HeadsFirst({in.query, in.key, in.value});
  const auto [y, logsumexp, seed, offset] = at::_scaled_dot_product_efficient_attention(
      qkv[0], qkv[1], qkv[2], mask.defined() ? std::optional(bias(mask, in.query)) : std::nullopt,
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, is_causal, in.scale);
  const auto backward = [=, scale = in.scale](const at::Tensor& dy, const Tensors& saved) {
    const Tensors x = HeadsFirst({dy, saved[0], saved[1], saved[2], saved[3]});
    const auto [dq, dk, dv, unused] = at::_scaled_dot_product_efficient_attention_backward(
        x[0], x[1], x[2], x[3], bias(saved[5], dy), x[4], saved[4], seed, offset, /*dropout_p=*/0,
        {true, true, true, false}, is_causal, scale);
    return HeadsFirst({dq, dk, dv});
  };
  return {SwapHeadsAndSequence(y), logsumexp.narrow(2, 0, in.query.size(1)), logsumexp, backward};
}

// The mean number of keys computed per query. A partly masked tile is computed in full.
double KeysComputed(const AttentionArguments& in) {
  constexpr double kHalfTile = 64;
  const Visibility& seen = in.visibility;
  const auto length = static_cast<double>(in.key.size(1));
  if (seen.mask.defined() || (!in.is_causal && seen.window == 0)) return length;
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
BackendRun Simulated(Form form, const AttentionArguments& in) {
  const at::Tensor& query = in.query;
  const Visibility& seen = in.visibility;
  const double flops = 2 * static_cast<double>(query.numel()) * KeysComputed(in);
  const Cost::Kind kind = RateOf(form);
  const at::Tensor y = at::empty_like(query);
  const at::Tensor logsumexp =
      at::empty({query.size(0), query.size(2), query.size(1)}, query.options().dtype(at::kFloat));
  Charge({query, in.key, in.value, y, seen.mask}, {kind, 2 * flops});
  const auto backward = [=](const at::Tensor& dy, const Tensors& saved) {
    const at::Tensor& q = saved[0];
    const at::Tensor wide = at::empty(q.sizes(), q.options().dtype(at::kFloat));
    const at::Tensor by_key = at::empty(Resized(q.sizes(), 1, saved[1].size(1)), q.options());
    Tensors gradients = {at::empty_like(q), by_key, at::empty_like(by_key)};
    Charge({dy, saved[3], wide});
    Charge({q, saved[1], saved[2], dy, wide, gradients[1], gradients[2], saved[5]},
           {kind, 5 * flops});
    Charge({wide, gradients[0]});
    for (size_t i = 1; i < 3 && q.size(2) != saved[1].size(2); ++i) {
      gradients[i] = gradients[i].unflatten(2, {saved[1].size(2), -1}).sum(3);
    }
    return gradients;
  };
  return {y, logsumexp, logsumexp, backward};
}

// A backend's backward computes the probabilities from the log-sum-exp, and their mean gradient
// from the output. So once both include the sinks, it is right with sinks too.
BackendRun RunBackend(Form form, const AttentionArguments& in) {
  const at::NoGradGuard outside_autograd;
  const auto real = [&] {
    if (form == Form::kCudnn) return ByCudnn(in);
    return form == Form::kFlash ? ByFlash(in) : ByMemoryEfficient(in);
  };
  BackendRun run = IsSimulated(in.query) ? Simulated(form, in) : real();
  if (!in.sinks.defined()) return run;
  const at::Tensor margin = run.logsumexp - Widened(in.sinks).unsqueeze(1);
  run.output.mul_(SwapHeadsAndSequence(margin.sigmoid()).unsqueeze(3));
  run.logsumexp.add_(at::softplus(-margin));
  return run;
}

// cuDNN and FlashAttention support grouped-query attention natively.
Tensors InputsFor(Form form, const Tensors& qkv) {
  const int64_t copies = form == Form::kMemoryEfficient ? qkv[0].size(2) / qkv[1].size(2) : 1;
  const auto heads = [&](const at::Tensor& x) {
    return copies > 1 ? x.repeat_interleave(copies, 2) : Aligned(x);
  };
  return {Aligned(qkv[0]), heads(qkv[1]), heads(qkv[2])};
}

}  // namespace

BlockAttention GpuAttentionBlock(Form form, const Tensors& qkv, const BlockMask& mask,
                                 double scale) {
  Visibility seen = mask.visibility;
  if (!mask.is_causal) {
    seen.window = mask.window;
    seen.mean_keys = static_cast<double>(mask.window) + static_cast<double>(qkv[0].size(1)) / 2;
  }
  const Tensors x = InputsFor(form, qkv);
  const BackendRun run =
      RunBackend(form, {x[0], x[1], x[2], seen, scale, true, {}, mask.is_causal});
  const auto backward =
      [form, of_backend = run.backward, view = run.logsumexp, native = run.native_logsumexp,
       bias = seen.mask](const Tensors& again, const AttentionResult& whole, const at::Tensor& dy) {
        view.copy_(SwapHeadsAndSequence(whole.logsumexp));
        Tensors gradients = of_backend(
            Aligned(dy), Joined(InputsFor(form, again), {Aligned(whole.output), native, bias}));
        for (size_t i = 1; i < 3 && gradients[i].size(2) != again[i].size(2); ++i) {
          gradients[i] = Widened(gradients[i]).unflatten(2, {again[i].size(2), -1}).sum(3);
        }
        return gradients;
      };
  return {{run.output, SwapHeadsAndSequence(run.logsumexp)}, backward};
}

AttentionResult GpuAttention(Form form, const AttentionArguments& in) {
  CheckDevices({in.query, in.key, in.value, in.visibility.mask, in.visibility.offsets});
  const Tensors qkv = InputsFor(form, {in.query, in.key, in.value});
  const BackendRun run = RunBackend(
      form, {qkv[0], qkv[1], qkv[2], in.visibility, in.scale, in.wants_logsumexp, in.sinks});
  // libtorch reuses cuDNN's plan whatever the strides of the gradient, so those must not vary.
  const auto backward = [of_backend = run.backward](const Backward& back) {
    return of_backend(Aligned(back.grads[0]), back.saved);
  };
  return {Differentiable("Attention", qkv, {run.output},
                         Joined(qkv, {run.output, run.native_logsumexp, in.visibility.mask}),
                         backward)[0],
          run.logsumexp};
}

}  // namespace tessera::ops
