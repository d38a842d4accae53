#include "autograd/ops/kernel_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/attention.h"

namespace tessera::ops {
namespace {

// Returns the number of lines in a block. Each block sums its own part of the bias's gradient, so
// the result does not depend on the thread count. Together the partial sums are no larger than the
// keys.
int64_t BlockLines(const at::Tensor& key) {
  const int64_t blocks = std::clamp<int64_t>(key.size(1) * key.size(4) / key.size(2), 1, 8);
  return std::max<int64_t>(32, CeilDiv(key.size(1), blocks));
}

at::Tensor WithAdjacentFeatures(const at::Tensor& x) {
  return x.stride(-1) == 1 ? x.detach() : Dense(x);
}

// An empty tensor with the memory order of `x`, if that leaves the last dim contiguous.
at::Tensor EmptyLike(const at::Tensor& x) {
  const at::Tensor y = at::empty_like(x);
  return y.stride(-1) == 1 ? y : at::empty(x.sizes(), x.options());
}

// One call of the kernel: one KV head of one line of one sample.
struct Task {
  // The heads of `x` that belong to this task's KV head.
  std::vector<kernels::Matrix> In(const at::Tensor& x) const {
    const int64_t shares = x.size(3) / kv_heads;
    std::vector<kernels::Matrix> heads;
    for (int64_t i = head * shares; i < (head + 1) * shares; ++i) {
      heads.push_back(
          MatrixOf(x, 2, 4, sample * x.stride(0) + line * x.stride(1) + i * x.stride(3)));
    }
    return heads;
  }

  // The same for the queries, keys and values, which are the first three tensors of `x`.
  kernels::Heads In(const Tensors& x) const { return {In(x[0]), In(x[1])[0], In(x[2])[0]}; }

  kernels::Logits LogitsIn(const Tensors& saved, kernels::Logits logits) const {
    const auto own = [&]<typename T>(const at::Tensor& x, int64_t second, T /*type*/) -> const T* {
      if (!x.defined()) return nullptr;
      return At<T>(x, sample % x.size(0) * x.stride(0) + second * x.stride(1));
    };
    const int64_t first_head = head * saved[0].size(3) / kv_heads;
    logits.reach = own(saved[3], 0, int64_t{});
    logits.key_bias = own(saved[4], line, float{});
    logits.bias = own(saved[5], head, float{});
    logits.sinks = saved[6].defined() ? At<float>(saved[6], first_head) : nullptr;
    logits.whole_logsumexp = own(saved[7], first_head, float{});
    logits.whole_dots = own(saved[8], first_head, float{});
    return logits;
  }

  int64_t kv_heads;
  int64_t sample;
  int64_t head;
  int64_t line;
};

// Runs all tasks in parallel. For the planner's cost, each does `products` matmuls the size of the
// logits.
void ForEachTask(const Tensors& saved, bool is_causal, int products,
                 const std::function<void(const Task&)>& run) {
  const at::Tensor& key = saved[1];
  const double flops = (is_causal ? 1 : 2) * products * static_cast<double>(saved[0].numel()) *
                       static_cast<double>(key.size(2));
  Launch({saved[0], key, saved[2]}, {Cost::Kind::kAttention, flops}, [&] {
    const int64_t lines = key.size(1);
    const int64_t block_lines = BlockLines(key);
    const int64_t blocks = CeilDiv(lines, block_lines);
    const int64_t heads = key.size(3);
    ForRows(key.size(0) * blocks * heads, key.size(2) * key.size(2), [&](Range some) {
      for (int64_t i = some.begin; i < some.end; ++i) {
        const int64_t first = i / heads % blocks * block_lines;
        for (int64_t line = first; line < std::min(first + block_lines, lines); ++line) {
          run({heads, i / heads / blocks, i % heads, line});
        }
      }
    });
  });
}

Tensors AttentionBackward(const Backward& in, const kernels::Logits& scalars) {
  const at::Tensor dy = WithAdjacentFeatures(in.grads[0]);
  Tensors gradients = {EmptyLike(in.saved[0]), EmptyLike(in.saved[1]), EmptyLike(in.saved[2]), {}};
  const int64_t block_lines = BlockLines(in.saved[1]);
  at::Tensor parts;  // [blocks, batch, heads, query, key]
  if (in.wanted[3]) {
    parts = at::zeros_like(in.saved[5].expand({CeilDiv(dy.size(1), block_lines), -1, -1, -1, -1}),
                           at::MemoryFormat::Contiguous);
  }
  ForEachTask(in.saved, scalars.is_causal, /*products=*/5, [&](const Task& task) {
    float* const dbias =
        parts.defined()
            ? At<float>(parts, task.line / block_lines * parts.stride(0) +
                                   task.sample * parts.stride(1) + task.head * parts.stride(2))
            : nullptr;
    kernels::AttentionBackward(task.In(in.saved), task.LogitsIn(in.saved, scalars), task.In(dy),
                               task.In(gradients), dbias);
  });
  if (parts.defined()) gradients[3] = parts.sum(0);
  return gradients;
}

// The tensors that tasks read. `whole` has the log-sum-exp and the dots, or neither is defined.
Tensors OperandsOf(const Tensors& qkv, const AttentionLogits& logits, const Tensors& whole) {
  const auto dense = [](const at::Tensor& x, at::ScalarType dtype = at::kFloat) {
    return x.defined() ? Dense(x).to(dtype) : x;
  };
  return {WithAdjacentFeatures(qkv[0]),
          WithAdjacentFeatures(qkv[1]),
          WithAdjacentFeatures(qkv[2]),
          dense(logits.reach, at::kLong),
          dense(logits.key_bias),
          dense(logits.bias),
          dense(logits.sinks),
          dense(whole[0]),
          dense(whole[1])};
}

kernels::Logits ScalarsOf(const AttentionLogits& logits) {
  return {static_cast<float>(logits.scale), logits.is_causal, logits.window};
}

}  // namespace

Tensors KernelAttentionBackward(const Tensors& qkv, const AttentionLogits& logits,
                                const at::Tensor& dy, const at::Tensor& dots) {
  Tensors gradients = AttentionBackward(
      {{dy}, OperandsOf(qkv, logits, {logits.logsumexp, dots}), {true, true, true, false}},
      ScalarsOf(logits));
  gradients.pop_back();
  return gradients;
}

at::Tensor KernelAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const AttentionLogits& logits) {
  CheckDevices({query, key, value});
  const Tensors saved = OperandsOf({query, key, value}, logits, Tensors(2));
  const at::Tensor y = EmptyLike(saved[0]);
  const kernels::Logits scalars = ScalarsOf(logits);
  const at::Tensor& sums = logits.logsumexp;
  ForEachTask(saved, scalars.is_causal, /*products=*/2, [&](const Task& task) {
    const int64_t first_head =
        (task.sample * task.kv_heads + task.head) * y.size(3) / task.kv_heads;
    kernels::Attention(task.In(saved), task.LogitsIn(saved, scalars), task.In(y),
                       sums.defined() ? At<float>(sums, first_head * y.size(2)) : nullptr);
  });
  return Differentiable("Attention", {query, key, value, logits.bias}, {y}, saved,
                        [=](const Backward& in) { return AttentionBackward(in, scalars); })[0];
}

}  // namespace tessera::ops
