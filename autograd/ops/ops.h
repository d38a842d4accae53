// The heavy operations of a model, all differentiable and all local to a rank. Any size may be 0.
//
// Each has a reference in plain ATen, which runs on any device and dtype. forms.h chooses between
// the reference and the fast forms, which support float32 and bfloat16, compute in float32 and
// round once.
//
//   y = ops::Linear(ops::Glu(Activation::kSilu, gate, up, kernels), weight, /*bias=*/{}, kernels);
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/ops/forms.h"
#include "autograd/ops/rope.h"
#include "autograd/ops/visibility.h"

namespace tessera {

enum class Activation : uint8_t {
  kSilu,
  kGeluTanh,     // GELU's tanh approximation.
  kGelu,         // The exact GELU. Glu has no fused kernel for it.
  kClampedSilu,  // gpt-oss's. See kernels/gating.h.
};

}  // namespace tessera

namespace tessera::ops {

// x [..., in] times weight [out, in] transposed, plus `bias` [out] if it is defined.
at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels);

// A low-rank update of a linear layer's weight, scale * b * a, as in LoRA. It may be undefined.
struct LowRank {
  bool defined() const { return a.defined(); }

  at::Tensor a;  // [rank, in]
  at::Tensor b;  // [out, rank]
  double scale = 1;
};

// What the update adds to a linear layer's result for `x`.
at::Tensor LowRankProduct(const at::Tensor& x, const LowRank& update, Kernels kernels);

// Linear for several weights. Weights that are adjacent in memory, with biases that are too, are
// fused into one matmul, and their results are views of one tensor. Backward is fused likewise if
// the results' gradients arrive side by side in one tensor. `updates` is empty, or has an entry for
// each weight, whose matmuls accumulate straight into the result and into the gradient of `x`.
std::vector<at::Tensor> Linears(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                const std::vector<at::Tensor>& biases, Kernels kernels,
                                const std::vector<LowRank>& updates = {});

// Linear without a bias, with a result in at least float32. `prepare` is applied to the weight
// after any conversion to the matmul's dtype.
at::Tensor WideLinear(const at::Tensor& x, const at::Tensor& weight,
                      const std::function<at::Tensor(const at::Tensor&)>& prepare, Kernels kernels);

// `a` [..., rows, depth] times `b` [..., depth, columns]. Their batch dims must be equal.
at::Tensor BatchedMatmul(const at::Tensor& a, const at::Tensor& b, Kernels kernels);

// Swaps dims 1 and 2 of `x` [batch, rows, columns] or [batch, rows, columns, width], into a
// contiguous tensor.
at::Tensor Transpose(const at::Tensor& x, Kernels kernels);

// The rows of `table` [rows, dim] for `ids` [...], and zeros for an id that is out of range.
at::Tensor Embedding(const at::Tensor& table, const at::Tensor& ids, Kernels kernels);

// Normalizes the last dim: LayerNorm if `bias` is defined, and otherwise RMSNorm.
at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                double epsilon, Kernels kernels);
// Returns the residual x + branch, and its norm. Backward sums the gradients of both in one pass,
// which saves time even if `branch` is undefined.
std::pair<at::Tensor, at::Tensor> AddNorm(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& weight, const at::Tensor& bias,
                                          double epsilon, Kernels kernels);

at::Tensor Activate(Activation activation, const at::Tensor& x);

// A gated linear unit: activation(gate) * up. With kSilu it is SwiGLU.
at::Tensor Glu(Activation activation, const at::Tensor& gate, const at::Tensor& up,
               Kernels kernels);

// sigmoid(gate) * values, times `mask` [..., 1] if that is defined. The mask gets no gradient.
// With `by_channel`, the last dim of the result may be the outermost in memory, which makes a later
// Transpose free.
at::Tensor Gate(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& mask,
                Kernels kernels, bool by_channel = false);

struct AttentionOptions {
  std::optional<double> scale;  // Of the logits; by default 1 / sqrt(head_dim).
  bool wants_logsumexp = false;
  // Optional, [heads]. Each head's softmax has one more logit, whose probability goes to no value.
  at::Tensor sinks;
  // Optional. It is applied to the probabilities [batch, heads, query, key]. Only the reference
  // holds those, so it runs, and needs a Visibility that was made for Kernels::kAten.
  std::function<at::Tensor(const at::Tensor&)> dropout;
};

struct AttentionResult {
  at::Tensor output;     // [batch, sequence, heads, the values' width]
  at::Tensor logsumexp;  // If requested: [batch, heads, sequence], with no gradient.
};

// Causal attention. `query` is [batch, sequence, heads, head_dim]. `key` and `value` may have fewer
// heads, each shared by consecutive query heads (grouped-query attention), and `value` may have a
// different head width.
AttentionResult CausalAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, Kernels kernels,
                                const Visibility& visibility = {},
                                const AttentionOptions& options = {});

// Axial attention: non-causal attention within each line (a row or a column of a grid) of
// [batch, lines, length, heads, head_dim], which may have any strides. Two optional biases are
// added to the logits: `key_bias` [batch, lines, length], which gets no gradient, for each key, and
// `bias` [batch, heads, query, key], which all lines share. There is a fast form for every device
// and dtype, and it holds the logits of at most a few lines at a time, in backward too.
at::Tensor LineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& key_bias, const at::Tensor& bias, Kernels kernels);

// Returns the statistics that cross-entropy needs from `logits` [rows, classes], as [rows, 2] in at
// least float32: each row's log-sum-exp, and its logit for `targets` [rows], or 0 where the target
// is out of range.
at::Tensor SoftmaxStatistics(const at::Tensor& logits, const at::Tensor& targets, Kernels kernels);

// The next two functions are outside autograd. Their `logits` must be contiguous, except that on a
// GPU the rows may be padded with zeros to a multiple of 8.

// Returns each row's cross-entropy, and overwrites the logits with its gradient. Both are 0 where a
// target is negative.
at::Tensor CrossEntropyInPlace(const at::Tensor& logits, const at::Tensor& targets,
                               Kernels kernels);

// Overwrites the logits with the gradient of the rows' cross-entropies, scaled by `weights` [rows].
// `logsumexp` [rows] may include further classes, such as other ranks' shards of the vocabulary.
void CrossEntropyGradientInPlace(const at::Tensor& logits, const at::Tensor& targets,
                                 const at::Tensor& logsumexp, const at::Tensor& weights,
                                 Kernels kernels);

}  // namespace tessera::ops
