#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gpu_attention.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/kernel_attention.h"
#include "autograd/ops/ops.h"
#include "parallel/range.h"

namespace tessera::ops {
namespace {

// The number of logits computed at a time. A GPU works best on a few large calls. A CPU, which gets
// here for a dtype that has no kernel, works best on what fits in its cache.
constexpr int64_t kCpuChunk = 1 << 17;
constexpr int64_t kDeviceChunk = 1 << 25;

double ScaleOf(const at::Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(query.size(-1)));
}

// Some lines of one sample.
struct Chunk {
  // A view, [lines, heads, length, head_dim].
  at::Tensor In(const at::Tensor& x) const {
    return x[sample].slice(0, lines.begin, lines.end).transpose(1, 2);
  }

  // A dense copy in at least float32, [lines * heads, length, head_dim].
  at::Tensor Take(const at::Tensor& x) const { return Widened(In(x)).contiguous().flatten(0, 1); }

  void Put(const at::Tensor& values, const at::Tensor& x) const {
    const at::Tensor target = In(x);
    target.copy_(values.view(target.sizes()));
  }

  // [lines * heads, query, key]
  at::Tensor Probabilities(const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& key_bias, const at::Tensor& bias) const {
    const at::Tensor logits =
        at::empty({query.size(0), query.size(1), key.size(1)}, query.options());
    logits.baddbmm_(query, key.mT(), /*beta=*/0, ScaleOf(query));
    const at::Tensor by_line = logits.unflatten(0, {lines.size(), -1});
    if (key_bias.defined()) {
      by_line.add_(key_bias[sample].slice(0, lines.begin, lines.end).unsqueeze(1).unsqueeze(1));
    }
    if (bias.defined()) by_line.add_(bias[sample]);
    return logits.softmax(-1);
  }

  int64_t sample;
  Range lines;
};

std::vector<Chunk> ChunksOf(const at::Tensor& query) {
  std::vector<Chunk> chunks;
  const int64_t a_line = query.size(3) * query.size(2) * query.size(2);
  const int64_t lines = std::max<int64_t>(
      1, (IsOnGpu(query) ? kDeviceChunk : kCpuChunk * at::get_num_threads()) / a_line);
  for (int64_t sample = 0; sample < query.size(0); ++sample) {
    for (const Range part : Chunks({0, query.size(1)}, lines)) chunks.push_back({sample, part});
  }
  return chunks;
}

at::Tensor DenseAndWide(const at::Tensor& bias) {
  return bias.defined() ? Widened(Dense(bias)) : bias;
}

// The softmax is recomputed. A saved log-sum-exp would be lost to rounding in a line whose keys are
// all masked.
Tensors ChunkedBackward(const Backward& in) {
  const at::Tensor& key_bias = in.saved[3];
  const at::Tensor bias = DenseAndWide(in.saved[4]);
  Tensors gradients = {at::empty_like(in.saved[0]), at::empty_like(in.saved[1]),
                       at::empty_like(in.saved[2]),
                       in.wanted[3] ? at::zeros_like(bias) : at::Tensor()};
  for (const Chunk& chunk : ChunksOf(in.saved[0])) {
    const at::Tensor query = chunk.Take(in.saved[0]);
    const at::Tensor key = chunk.Take(in.saved[1]);
    const at::Tensor dy = chunk.Take(in.grads[0]);
    const at::Tensor weights = chunk.Probabilities(query, key, key_bias, bias);
    const at::Tensor dlogits = at::_softmax_backward_data(dy.bmm(chunk.Take(in.saved[2]).mT()),
                                                          weights, -1, weights.scalar_type());
    chunk.Put(dlogits.bmm(key).mul_(ScaleOf(query)), gradients[0]);
    chunk.Put(dlogits.mT().bmm(query).mul_(ScaleOf(query)), gradients[1]);
    chunk.Put(weights.mT().bmm(dy), gradients[2]);
    if (!in.wanted[3]) continue;
    const at::Tensor by_line = dlogits.unflatten(0, {chunk.lines.size(), -1});
    gradients[3][chunk.sample].add_(by_line.size(0) == 1 ? by_line[0] : by_line.sum(0));
  }
  return gradients;
}

}  // namespace

at::Tensor LineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& key_bias, const at::Tensor& bias, Kernels kernels) {
  TORCH_CHECK(query.dim() == 5 && key.sizes() == query.sizes() && value.sizes() == query.sizes(),
              "Attention cannot use queries ", query.sizes(), " with keys ", key.sizes(),
              " and values ", value.sizes());
  TORCH_CHECK(!key_bias.defined() || key_bias.sizes() == query.sizes().slice(0, 3), "Queries ",
              query.sizes(), " cannot use a mask of shape ", key_bias.sizes());
  TORCH_CHECK(!bias.defined() || bias.sizes() == at::IntArrayRef({query.size(0), query.size(3),
                                                                  query.size(2), query.size(2)}),
              "Queries ", query.sizes(), " cannot use a bias of shape ", bias.sizes());
  const Form form = Choose(Op::kLineAttention, kernels, query);
  if (form == Form::kReference) {
    at::Tensor logits = query.transpose(2, 3).matmul(key.permute({0, 1, 3, 4, 2})) * ScaleOf(query);
    if (key_bias.defined()) logits = logits + key_bias.detach().unsqueeze(2).unsqueeze(2);
    if (bias.defined()) logits = logits + bias.unsqueeze(1);
    return logits.softmax(-1).to(value.dtype()).matmul(value.transpose(2, 3)).transpose(2, 3);
  }
  if (form == Form::kCpuKernel) {
    return KernelAttention(query, key, value,
                           {.scale = ScaleOf(query), .key_bias = key_bias, .bias = bias});
  }
  if (form == Form::kGpuKernel) return GpuLineAttention(query, key, value, key_bias, bias);
  const at::Tensor y = at::empty_like(query);
  {
    const at::NoGradGuard no_grad;
    const at::Tensor wide_bias = DenseAndWide(bias);
    for (const Chunk& chunk : ChunksOf(query)) {
      chunk.Put(chunk.Probabilities(chunk.Take(query), chunk.Take(key), key_bias, wide_bias)
                    .bmm(chunk.Take(value)),
                y);
    }
  }
  return Differentiable("LineAttention", {query, key, value, bias}, {y},
                        {query, key, value, key_bias, bias}, ChunkedBackward)[0];
}

}  // namespace tessera::ops
