// The delta rule's passes between its batched matmuls. Each is one kernel in the form kGpuKernel,
// and otherwise ATen calls. The names are those of kernels/delta_rule.h.
//
// A chunked tensor is [batch, heads, chunks, tokens of a chunk, columns], in at least float32. The
// last chunk is padded with zeros, which change nothing.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <tuple>

#include "autograd/ops/forms.h"
#include "kernels/cuda/kernels.h"

namespace tessera::ops {

// Chunked queries or keys, whose rows `factors` brought to a length of `scale`.
struct NormalizedChunks {
  at::Tensor values;
  at::Tensor factors;
  double scale = 1;
};

// What ChunkPasses::DecaysBackward takes. It changes the first three.
struct ChunkGradients {
  at::Tensor dqk;    // Comes as the gradient of D * (Q K^T), and leaves as that of Q K^T.
  at::Tensor dkk;    // Comes as that of -A, and leaves as that of K K^T plus its transpose.
  at::Tensor dbeta;  // The part through A is added.
  at::Tensor dlog_gamma;
  at::Tensor dlog_delta;
};

class ChunkPasses {
 public:
  // `values` is the rule's input [batch, sequence, heads, value_dim].
  ChunkPasses(const at::Tensor& values, Form form);

  int64_t rows() const { return rows_; }  // The tokens of a chunk.

  // A chunked copy of [batch, sequence, heads or key heads, width or nothing].
  at::Tensor Split(const at::Tensor& x) const;
  NormalizedChunks SplitNormalized(const at::Tensor& x, double scale) const;

  // Split's backward: a tensor with the shape and dtype of `like`, summed over the heads that share
  // one of its heads. With `normalized` it is SplitNormalized's, and may overwrite `x`.
  at::Tensor Join(at::Tensor x, const at::Tensor& like,
                  const NormalizedChunks& normalized = {}) const;

  // The dot products along the last dim, which stays with a size of 1.
  at::Tensor RowDots(const at::Tensor& a, const at::Tensor& b) const;

  // Returns D, gamma and the inverse of I + A, which is `known_inverse` if that is defined. The
  // arguments are chunked and contiguous.
  std::tuple<at::Tensor, at::Tensor, at::Tensor> Decays(const at::Tensor& log_decay,
                                                        const at::Tensor& beta,
                                                        const at::Tensor& kk,
                                                        const at::Tensor& known_inverse) const;

  // Returns the gradient of the log decays. The first four arguments are contiguous.
  at::Tensor DecaysBackward(const at::Tensor& d, const at::Tensor& beta, const at::Tensor& qk,
                            const at::Tensor& kk, ChunkGradients& gradients) const;

 private:
  at::Tensor Empty(const at::Tensor& x) const;
  gpu::ChunkedTokens Describe(const at::Tensor& tokens, const at::Tensor& chunks,
                              const NormalizedChunks& normalized) const;
  // Fills `chunks.values`, and normalizes them if there are `chunks.factors` to fill.
  void LaunchSplit(const at::Tensor& x, const NormalizedChunks& chunks) const;

  int64_t length_;
  int64_t heads_;
  int64_t rows_;
  bool by_kernels_;
};

}  // namespace tessera::ops
