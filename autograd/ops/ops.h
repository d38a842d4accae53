// The heavy operations of a model, all differentiable and all local to a rank. Any size may be 0.
//
// Each has a reference in plain ATen, which runs on any device and dtype. forms.h chooses between
// that and the fast forms, which serve float32 and bfloat16, work in float32 and round once.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/ops/forms.h"
#include "autograd/ops/visibility.h"

namespace tessera::ops {

// x [..., in] times weight [out, in] transposed, plus `bias` [out] if it is defined.
at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels);

// The same for several weights. Those that follow each other in memory, as their biases do, are one
// matmul, and their results are then views of one tensor. Backward is as few matmuls if it gets
// their gradients side by side in one tensor.
std::vector<at::Tensor> Linears(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                const std::vector<at::Tensor>& biases, Kernels kernels);

// Linear without a bias, with a result in at least float32. The weight goes through `prepare` in
// the dtype in which it is multiplied.
at::Tensor WideLinear(const at::Tensor& x, const at::Tensor& weight,
                      const std::function<at::Tensor(const at::Tensor&)>& prepare, Kernels kernels);

// `a` [..., rows, depth] times `b` [..., depth, columns]. Their first dims must be the same.
at::Tensor BatchedMatmul(const at::Tensor& a, const at::Tensor& b, Kernels kernels);

// Swaps dims 1 and 2 of `x` [batch, rows, columns] or [batch, rows, columns, width], into a
// contiguous tensor.
at::Tensor Transpose(const at::Tensor& x, Kernels kernels);

// The rows of `table` [rows, dim] for `ids` [...], and zeros for an id that is no row of it.
at::Tensor Embedding(const at::Tensor& table, const at::Tensor& ids, Kernels kernels);

// These normalise the last dim. With a bias it is LayerNorm, and without one RMSNorm.
at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                double epsilon, Kernels kernels);
// Gives the residual x + branch, and the norm of that. Backward sums the gradients of both in the
// same pass, which is worth having even if `branch` is undefined.
std::pair<at::Tensor, at::Tensor> AddNorm(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& weight, const at::Tensor& bias,
                                          double epsilon, Kernels kernels);

// silu(gate) * up.
at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up, Kernels kernels);

// sigmoid(gate) * values, times `mask` [..., 1] if that is defined. The mask gets no gradient.
// With `by_channel`, the last dim of the result may be the outermost in memory, which makes a later
// Transpose free.
at::Tensor Gate(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& mask,
                Kernels kernels, bool by_channel = false);

// Rotates feature i of each head of x [batch, sequence, heads, head_dim] with feature
// i + head_dim / 2. `cos` and `sin` are [sequence, head_dim / 2], or the same for each sample,
// in at least float32.
at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, Kernels kernels);

// The same for queries and keys, as one op that hands the values on.
std::vector<at::Tensor> RopeQkv(const std::vector<at::Tensor>& qkv, const at::Tensor& cos,
                                const at::Tensor& sin, Kernels kernels);

struct AttentionOptions {
  std::optional<double> scale;  // Of the logits; by default 1 / sqrt(head_dim).
  bool wants_logsumexp = false;
};

struct Attended {
  at::Tensor output;     // [batch, sequence, heads, the values' width]
  at::Tensor logsumexp;  // If it is wanted: [batch, heads, sequence], outside autograd.
};

// `query` is [batch, sequence, heads, head_dim]. `key` and `value` may have fewer heads, each of
// which then serves that many consecutive query heads, and `value` may have another width.
Attended CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         Kernels kernels, const Visibility& visibility = {},
                         const AttentionOptions& options = {});

// Attention within each line of [batch, lines, length, heads, head_dim], which may have any
// strides. Either of these may be undefined: `key_bias` [batch, lines, length], which gets no
// gradient, is added to the logits of each key, and `bias` [batch, heads, query, key] to those of
// each line. The fast forms serve every device and dtype, and hold the logits of at most a few
// lines at a time, in backward too.
at::Tensor LineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& key_bias, const at::Tensor& bias, Kernels kernels);

// What cross-entropy needs of `logits` [rows, classes], as [rows, 2] in at least float32: the log
// of the sum of exponentials, and the logit of `targets` [rows], or 0 where that is no class of
// these.
at::Tensor SoftmaxStatistics(const at::Tensor& logits, const at::Tensor& targets, Kernels kernels);

// These two are outside autograd. Their `logits` are contiguous, but that on a GPU the rows may be
// padded to a multiple of 8, with zeros.

// Gives each row's cross-entropy, and turns the logits into its gradient. Both are 0 where a target
// is negative.
at::Tensor CrossEntropyInPlace(const at::Tensor& logits, const at::Tensor& targets,
                               Kernels kernels);

// Turns the logits into the gradient of the rows' cross-entropies, each times its `weights` [rows].
// `logsumexp` [rows] may cover further classes.
void CrossEntropyGradientInPlace(const at::Tensor& logits, const at::Tensor& targets,
                                 const at::Tensor& logsumexp, const at::Tensor& weights,
                                 Kernels kernels);

}  // namespace tessera::ops
