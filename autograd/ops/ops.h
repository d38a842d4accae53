// The heavy operations of a model, all differentiable and all local to a rank. Any size may be 0.
//
// Each has a plain ATen twin, which runs on any device and dtype and is the oracle for its fast
// form. The fast forms serve float32 and bfloat16, work in float32 and round once. All run on a
// CPU, and those of the gates, RoPE, the loss and AdamW on a GPU too.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace tessera {

enum class Kernels : uint8_t {
  kFast,  // Where there is a fast form for the device and dtype, and otherwise the twin.
  kAten,
};

namespace ops {

// x [..., in] times weight [out, in] transposed, plus `bias` [out] if it is defined.
at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels);

// The same for several weights, as one product if they lie behind each other in memory and have no
// biases. The results may then be views of one tensor.
std::vector<at::Tensor> Linears(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                const std::vector<at::Tensor>& biases, Kernels kernels);

// `a` [..., rows, depth] times `b` [..., depth, columns]. Their first dims must be the same.
at::Tensor BatchedMatmul(const at::Tensor& a, const at::Tensor& b, Kernels kernels);

// Swaps the last two dims of `x` [batch, rows, columns], into a contiguous tensor.
at::Tensor Transpose(const at::Tensor& x, Kernels kernels);

// The rows of `table` [rows, dim] for `ids` [...], and zeros for an id that is no row of it.
at::Tensor Embedding(const at::Tensor& table, const at::Tensor& ids, Kernels kernels);

// All three normalise the last dim. The second gives x + branch, and the norm of that.
at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon, Kernels kernels);
std::pair<at::Tensor, at::Tensor> AddRmsNorm(const at::Tensor& x, const at::Tensor& branch,
                                             const at::Tensor& weight, double epsilon,
                                             Kernels kernels);
at::Tensor LayerNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     double epsilon, Kernels kernels);

// silu(gate) * up.
at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up, Kernels kernels);

// sigmoid(gate) * values, times `mask` [..., 1] if that is defined. The mask gets no gradient.
at::Tensor Gate(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& mask,
                Kernels kernels);

// Rotates feature i of each head of x [batch, sequence, heads, head_dim] with feature
// i + head_dim / 2. `cos` and `sin` are [sequence, head_dim / 2], or the same for each sample,
// in at least float32.
at::Tensor Rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, Kernels kernels);

// `query` and the result are [batch, sequence, heads, head_dim]. `key` and `value` may have fewer
// heads, each of which then serves that many consecutive query heads. `mask` is undefined, or
// from AttentionMask.
at::Tensor CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           Kernels kernels, const at::Tensor& mask = {});

// Lets each token see itself and only the `reach` [batch or 1, sequence] tokens before it. It is
// for queries of the dtype and device of `like`, and may serve any number of calls.
at::Tensor AttentionMask(const at::Tensor& reach, const at::Tensor& like, Kernels kernels);

// Attention within each line of [batch, lines, length, heads, head_dim], which may have any
// strides. Either of these may be undefined: `key_bias` [batch, lines, length], which gets no
// gradient, is added to the logits of each key, and `bias` [batch, heads, query, key] to those of
// each line. The fast form serves every device and dtype, and holds the logits of only a few lines
// at a time, in backward too.
at::Tensor LineAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& key_bias, const at::Tensor& bias, Kernels kernels);

// What cross-entropy needs of `logits` [rows, classes], as [rows, 2] in at least float32: the log
// of the sum of exponentials, and the logit of `targets` [rows], or 0 where that is no class of
// these.
at::Tensor SoftmaxStatistics(const at::Tensor& logits, const at::Tensor& targets, Kernels kernels);

// Outside autograd, turns contiguous `logits` into the gradient of the rows' cross-entropies, each
// times its `weights` [rows]. `logsumexp` [rows] may cover further classes.
void CrossEntropyGradientInPlace(const at::Tensor& logits, const at::Tensor& targets,
                                 const at::Tensor& logsumexp, const at::Tensor& weights,
                                 Kernels kernels);

}  // namespace ops
}  // namespace tessera
