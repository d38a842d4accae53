#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gpu_attention.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernel_attention.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {
namespace {

// The unfused reference, which materializes all the logits.
AttentionResult Unfused(const AttentionArguments& in, const AttentionOptions& options) {
  const int64_t shares = in.query.size(2) / in.key.size(2);
  const auto heads = [&](const at::Tensor& x) {
    return SwapHeadsAndSequence(Widened(x).repeat_interleave(shares, 2));
  };
  const int64_t length = in.query.size(1);
  const at::Tensor mask =
      in.visibility.mask.defined()
          ? in.visibility.mask
          : AttentionMask(at::arange(length, in.query.options().dtype(at::kLong)).unsqueeze(0),
                          in.query, Kernels::kAten);
  at::Tensor logits =
      SwapHeadsAndSequence(Widened(in.query)).matmul(heads(in.key).mT()) * in.scale + mask;
  if (in.sinks.defined()) {
    logits = at::cat(
        {logits, Widened(in.sinks).view({-1, 1, 1}).expand(Resized(logits.sizes(), 3, 1))}, 3);
  }
  at::Tensor probabilities = logits.softmax(-1).narrow(3, 0, length);
  if (options.dropout) probabilities = options.dropout(probabilities);
  return {SwapHeadsAndSequence(probabilities.matmul(heads(in.value))).to(in.query.dtype()),
          in.wants_logsumexp ? logits.detach().logsumexp(-1) : at::Tensor()};
}

AttentionResult ByAten(const AttentionArguments& in) {
  const at::Tensor& mask = in.visibility.mask;
  return {SwapHeadsAndSequence(at::scaled_dot_product_attention(
      SwapHeadsAndSequence(in.query), SwapHeadsAndSequence(in.key), SwapHeadsAndSequence(in.value),
      mask.defined() ? std::optional(mask) : std::nullopt, /*dropout_p=*/0,
      /*is_causal=*/!mask.defined(), in.scale, /*enable_gqa=*/in.key.size(2) != in.query.size(2)))};
}

// Attention by our CPU kernel. If `is_ours` is false, the kernel only stands in for libtorch's
// fused attention in the planner's simulation.
AttentionResult ByCpuKernel(const AttentionArguments& in, bool is_ours) {
  const at::Tensor& query = in.query;
  const at::Tensor& mask = in.visibility.mask;
  TORCH_CHECK(!is_ours || !mask.defined() ||
                  (mask.dim() == 2 && mask.size(1) == query.size(1) &&
                   (mask.size(0) == 1 || mask.size(0) == query.size(0))),
              "Queries ", query.sizes(), " cannot use a mask of shape ", mask.sizes());
  const at::Tensor logsumexp = in.wants_logsumexp
                                   ? at::empty({query.size(0), query.size(2), query.size(1)},
                                               query.options().dtype(at::kFloat))
                                   : at::Tensor();
  const AttentionLogits logits{.scale = in.scale,
                               .is_causal = is_ours || !mask.defined(),
                               .reach = is_ours ? mask : at::Tensor(),
                               .sinks = in.sinks,
                               .logsumexp = logsumexp};
  return {KernelAttention(query.unsqueeze(1), in.key.unsqueeze(1), in.value.unsqueeze(1), logits)
              .squeeze(1),
          logsumexp};
}

// Adds the sinks' gradient to a fast form's result. Raising a sink shrinks each query's output in
// proportion to the sink's probability.
at::Tensor WithSinkGradient(const AttentionResult& result, const at::Tensor& sinks) {
  const auto backward = [](const Backward& in) {
    const at::Tensor probabilities = (Widened(in.saved[2]).unsqueeze(1) - in.saved[1]).exp();
    const at::Tensor dots =
        (in.grads[0] * in.saved[0]).sum(at::IntArrayRef{3}, /*keepdim=*/false, at::kFloat);
    return Tensors{in.grads[0], -(probabilities * SwapHeadsAndSequence(dots)).sum(2).sum(0)};
  };
  return Differentiable("Sinks", {result.output, sinks}, {result.output},
                        {result.output, result.logsumexp, sinks}, backward)[0];
}

}  // namespace

at::Tensor PaddedTo(const at::Tensor& x, int64_t width) {
  return x.size(3) == width ? x : at::constant_pad_nd(x, {0, width - x.size(3)});
}

Form AttentionForm(const at::Tensor& query, int64_t width, const Visibility& visibility,
                   Kernels kernels) {
  const Operand operand{query.device(), query.scalar_type(), width};
  if (!visibility.is_local()) {
    // cuDNN refuses a single token.
    return Choose(Op::kAttention, kernels, operand,
                  query.size(1) == 1 ? Form::kCudnn : Form::kReference);
  }
  return visibility.mask.defined() ? Choose(Op::kLocalAttention, kernels, operand, Form::kFlash)
                                   : Form::kFlash;
}

AttentionResult CausalAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, Kernels kernels,
                                const Visibility& visibility, const AttentionOptions& options) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
                  key.sizes().slice(0, 3) == value.sizes().slice(0, 3) &&
                  key.size(0) == query.size(0) && key.size(1) == query.size(1) &&
                  key.size(3) == query.size(3) && key.size(2) > 0 &&
                  query.size(2) % key.size(2) == 0,
              "Attention cannot use queries ", query.sizes(), " with keys ", key.sizes(),
              " and values ", value.sizes());
  const int64_t value_width = value.size(3);
  if (query.numel() == 0) {
    // An empty batch must still reach all inputs in backward, or this rank would skip collectives.
    at::Tensor zero = query.sum() + key.sum() + value.sum();
    if (options.sinks.defined()) zero = zero + options.sinks.narrow(0, 0, 0).sum();
    return {zero.expand(Resized(query.sizes(), 3, value_width)).contiguous(),
            SwapHeadsAndSequence(Widened(query.detach()).sum(3))};
  }
  int64_t width = std::max(query.size(3), value_width);
  const Form form =
      options.dropout ? Form::kReference : AttentionForm(query, width, visibility, kernels);
  if (form != Form::kCpuKernel && form != Form::kReference) width = RoundUp(width, gpu::kPackSize);

  // As a view, the values would keep the whole result of a fused matmul alive.
  const AttentionArguments in{
      PaddedTo(query, width),
      PaddedTo(key, width),
      PaddedTo(value, width).contiguous(),
      visibility,
      options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
      options.wants_logsumexp || options.sinks.defined(),
      options.sinks};
  AttentionResult result;
  if (form == Form::kCpuKernel) {
    result = ByCpuKernel(in, /*is_ours=*/true);
  } else if (form != Form::kReference) {
    result = GpuAttention(form, in);
  } else if (in.wants_logsumexp || options.dropout ||
             (kernels == Kernels::kFast && IsOnGpu(query))) {
    // On a GPU, ATen's own dispatch might choose the very backend that has been withdrawn.
    result = Unfused(in, options);
  } else {
    result = StandsIn(query) ? ByCpuKernel(in, /*is_ours=*/false) : ByAten(in);
  }
  if (form != Form::kReference && in.sinks.defined()) {
    result.output = WithSinkGradient(result, in.sinks);
  }
  if (width != value_width) result.output = result.output.narrow(3, 0, value_width);
  return result;
}

}  // namespace tessera::ops
