#include "autograd/ops/block_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "autograd/ops/gpu.h"
#include "autograd/ops/gpu_attention.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernel_attention.h"
#include "parallel/range.h"

namespace tessera::ops {
namespace {

// The dot product of each query's output and its gradient: [batch, heads, sequence].
at::Tensor OutputDots(const at::Tensor& output, const at::Tensor& dy) {
  return SwapHeadsAndSequence((Widened(dy) * output).sum(3));
}

// [batch, heads, sequence, width], with a copy of a key or value for each query head.
at::Tensor ByQueryHead(const at::Tensor& x, const at::Tensor& query) {
  return SwapHeadsAndSequence(Widened(x).repeat_interleave(query.size(2) / x.size(2), 2));
}

at::Tensor BlockLogits(const Tensors& qkv, const BlockMask& mask, double scale) {
  at::Tensor logits = ByQueryHead(qkv[0], qkv[0]).matmul(ByQueryHead(qkv[1], qkv[0]).mT()) * scale;
  if (mask.visibility.mask.defined()) return logits + mask.visibility.mask;
  if (!mask.is_causal && mask.window == 0) return logits;
  const auto from_end = [](const at::Tensor& x) {
    return at::arange(-x.size(1), 0, x.options().dtype(at::kLong));
  };
  const at::Tensor distances = from_end(qkv[0]).unsqueeze(1) - from_end(qkv[1]);
  return logits.masked_fill_(mask.is_causal ? distances.lt(0) : distances.ge(mask.window),
                             -std::numeric_limits<double>::infinity());
}

BlockAttention UnfusedBlock(const Tensors& qkv, const BlockMask& mask, double scale) {
  const auto backward = [=](const Tensors& x, const AttentionResult& whole, const at::Tensor& dy) {
    const at::Tensor probabilities =
        (BlockLogits(x, mask, scale) - SwapHeadsAndSequence(whole.logsumexp).unsqueeze(3)).exp_();
    const at::Tensor by_head = ByQueryHead(dy, dy);
    const at::Tensor dlogits =
        (by_head.matmul(ByQueryHead(x[2], dy).mT()) - OutputDots(whole.output, dy).unsqueeze(3)) *
        probabilities * scale;
    const auto by_kv_head = [&](const at::Tensor& gradient) {
      return SwapHeadsAndSequence(gradient).unflatten(2, {x[1].size(2), -1}).sum(3);
    };
    return Tensors{SwapHeadsAndSequence(dlogits.matmul(ByQueryHead(x[1], dy))),
                   by_kv_head(dlogits.mT().matmul(ByQueryHead(x[0], dy))),
                   by_kv_head(probabilities.mT().matmul(by_head))};
  };
  const at::Tensor logits = BlockLogits(qkv, mask, scale);
  return {{SwapHeadsAndSequence(logits.softmax(-1).matmul(ByQueryHead(qkv[2], qkv[0]))),
           SwapHeadsAndSequence(logits.logsumexp(-1))},
          backward};
}

BlockAttention BlockByCpuKernel(const Tensors& qkv, const BlockMask& mask, double scale) {
  const AttentionLogits logits{.scale = scale,
                               .is_causal = mask.is_causal,
                               .window = mask.window,
                               .reach = mask.visibility.mask};
  const auto backward = [=](const Tensors& x, const AttentionResult& whole, const at::Tensor& dy) {
    AttentionLogits part = logits;
    part.logsumexp = SwapHeadsAndSequence(whole.logsumexp);
    Tensors gradients =
        KernelAttentionBackward({x[0].unsqueeze(1), x[1].unsqueeze(1), x[2].unsqueeze(1)}, part,
                                dy.unsqueeze(1), OutputDots(whole.output, dy));
    for (at::Tensor& gradient : gradients) gradient = gradient.squeeze(1);
    return gradients;
  };
  AttentionLogits own = logits;
  const at::Tensor& query = qkv[0];
  own.logsumexp =
      at::empty({query.size(0), query.size(2), query.size(1)}, query.options().dtype(at::kFloat));
  const at::Tensor output =
      KernelAttention(query.unsqueeze(1), qkv[1].unsqueeze(1), qkv[2].unsqueeze(1), own);
  return {{output.squeeze(1), SwapHeadsAndSequence(own.logsumexp)}, backward};
}

Form BlockForm(const Tensors& qkv, const BlockMask& mask, Kernels kernels) {
  const at::Tensor& query = qkv[0];
  if (mask.is_causal) return AttentionForm(query, query.size(3), mask.visibility, kernels);
  const Operand operand{query.device(), query.scalar_type(), query.size(3)};
  if (mask.window > 0) {
    return Choose(Op::kLocalAttention, kernels, operand, Form::kMemoryEfficient);
  }
  // With 64 keys beyond a multiple of 128, the backward of cuDNN before 9.26 gives NaN for a query
  // whose logits are all very negative.
  const int64_t keys = qkv[1].size(1);
  const bool suits_cudnn =
      mask.has_usual_shape && query.size(1) > 1 && keys > 1 && keys % 128 != 64;
  return Choose(Op::kAttention, kernels, operand, suits_cudnn ? Form::kReference : Form::kCudnn);
}

}  // namespace

Tensors PaddedForBlocks(Tensors qkv) {
  const int64_t width =
      RoundUp(std::max(qkv[0].size(3), qkv[2].size(3)), IsOnGpu(qkv[0]) ? gpu::kPackSize : 1);
  for (at::Tensor& x : qkv) x = PaddedTo(x, width);
  // As a view, the values would keep the whole result of a fused matmul alive.
  qkv[2] = qkv[2].contiguous();
  return qkv;
}

BlockAttention AttendBlock(const Tensors& qkv, const BlockMask& mask, double scale,
                           Kernels kernels) {
  const Form form = BlockForm(qkv, mask, kernels);
  if (form == Form::kReference) return UnfusedBlock(qkv, mask, scale);
  if (form == Form::kCpuKernel) return BlockByCpuKernel(qkv, mask, scale);
  return GpuAttentionBlock(form, qkv, mask, scale);
}

}  // namespace tessera::ops
