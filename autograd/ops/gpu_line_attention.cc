#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gpu_attention.h"
#include "autograd/ops/kernel_args.h"

namespace tessera::ops {
namespace {

// An alias or copy outside autograd that the kernel can read.
at::Tensor Readable(const at::Tensor& x) {
  const bool is_aligned =
      (x.storage_offset() | x.stride(0) | x.stride(1) | x.stride(2)) % gpu::kPackSize == 0;
  return is_aligned && x.stride(4) == 1 && (x.stride(3) == x.size(4) || x.size(3) == 1)
             ? x.detach()
             : x.detach().clone(at::MemoryFormat::Contiguous);
}

// Allocates `count` tensors shaped like `x`, side by side in one buffer. Their lines and positions
// have the same memory order as in `x`, so attention along columns needs no transpose.
Tensors EmptySideBySide(const at::Tensor& x, int64_t count) {
  const bool is_transposed = x.stride(1) < x.stride(2);
  const at::Tensor all = at::empty({x.size(0), x.size(is_transposed ? 2 : 1),
                                    x.size(is_transposed ? 1 : 2), count, x.size(3), x.size(4)},
                                   x.options());
  return (is_transposed ? all.transpose(1, 2) : all).unbind(3);
}

gpu::Lines LinesOf(const at::Tensor& x) {
  return {DataOf<uint16_t>(x), x.stride(0), x.stride(1), x.stride(2)};
}

// `saved` holds the queries, keys, values, output, key bias, pair bias and softmax statistics.
gpu::LineAttention ArgumentsOf(const Tensors& saved) {
  const auto size = [&](int dim) { return static_cast<int>(saved[0].size(dim)); };
  return {.batch = size(0),
          .lines = size(1),
          .length = size(2),
          .padded = static_cast<int>(saved[4].size(2)),
          .heads = size(3),
          .head_dim = size(4),
          .scale = static_cast<float>(1 / std::sqrt(size(4))),
          .q = LinesOf(saved[0]),
          .k = LinesOf(saved[1]),
          .v = LinesOf(saved[2]),
          .y = LinesOf(saved[3]),
          .key_bias = DataOf<float>(saved[4]),
          .bias = DataOf<uint16_t>(saved[5]),
          .statistics = reinterpret_cast<gpu::RowStatistics*>(DataOf<float>(saved[6]))};
}

// The cost of `matmuls` matmuls the size of the logits, padded to whole tiles. Backward counts as
// five, as for any attention; the kernel's share of the peak rate accounts for its extra work.
Cost LineAttentionCost(const gpu::LineAttention& k, int matmuls) {
  return {Cost::Kind::kLineAttention,
          2.0 * matmuls * k.batch * k.lines * k.heads * k.padded * k.padded * gpu::kTile};
}

Tensors LineAttentionBackward(const Backward& in) {
  const Tensors& saved = in.saved;
  const gpu::LineAttention k = ArgumentsOf(saved);
  const at::Tensor dy = Readable(in.grads[0]);
  Tensors gradients = EmptySideBySide(saved[0], 3);
  // Split the lines into enough groups to occupy about kWarps warps.
  constexpr int64_t kWarps = 4096;
  const int64_t tiles = k.padded / gpu::kTile;
  const int64_t groups = std::clamp<int64_t>(kWarps / (tiles * tiles * k.heads), 1, k.lines);
  const at::Tensor parts =
      in.wanted[3] ? at::empty({k.batch, groups, k.heads, k.padded, k.padded}, saved[4].options())
                   : at::Tensor();
  Launch(gpu::LineAttentionBackward{k, LinesOf(dy), LinesOf(gradients[0]), LinesOf(gradients[1]),
                                    LinesOf(gradients[2]), static_cast<int>(groups),
                                    DataOf<float>(parts)},
         {dy, saved[0], saved[1], saved[2], saved[3], gradients[0], parts},
         LineAttentionCost(k, 2));
  // Launch charged for the query-gradient kernel. Now charge for the key and bias kernels.
  Charge({dy, saved[0], saved[1], saved[2], gradients[1], gradients[2]}, LineAttentionCost(k, 2));
  if (!parts.defined()) return Joined(gradients, Tensors(1));
  Charge({dy, saved[0], saved[1], saved[2]}, LineAttentionCost(k, 1));
  return Joined(gradients, {parts.sum(1).narrow(2, 0, k.length).narrow(3, 0, k.length)});
}

}  // namespace

at::Tensor GpuLineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& key_bias, const at::Tensor& bias) {
  const int64_t length = query.size(2);
  const int64_t padded = RoundUp(length, gpu::kTile);
  const auto pad = [&](const at::Tensor& x, at::IntArrayRef sides, double with) {
    const bool is_ready = padded == length && x.storage_offset() == 0;
    return (is_ready ? x : at::constant_pad_nd(x, sides, with)).contiguous();
  };
  const int64_t more = padded - length;
  const at::TensorOptions wide = query.options().dtype(at::kFloat);
  const at::Tensor keys = key_bias.defined() ? key_bias.detach().to(at::kFloat)
                                             : at::zeros(query.sizes().slice(0, 3), wide);
  const at::Tensor y = EmptySideBySide(query, 1)[0];
  const Tensors saved = {
      Readable(query),
      Readable(key),
      Readable(value),
      y,
      pad(keys, {0, more}, -std::numeric_limits<double>::infinity()),
      bias.defined() ? pad(bias.detach().to(at::kBFloat16), {0, more, 0, more}, 0) : bias,
      at::empty({query.size(0), query.size(1), query.size(3), padded, 4}, wide)};
  const gpu::LineAttention k = ArgumentsOf(saved);
  Launch(k, {saved[0], saved[1], saved[2], y, saved[4], saved[5], saved[6]},
         LineAttentionCost(k, 2));
  return Differentiable("LineAttention", {query, key, value, bias}, {y}, saved,
                        LineAttentionBackward)[0];
}

}  // namespace tessera::ops
