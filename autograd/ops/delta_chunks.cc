#include "autograd/ops/delta_chunks.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "autograd/ops/kernel_args.h"
#include "kernels/delta_rule.h"

namespace tessera::ops {
namespace {

// [rows, rows] matrices of a chunk.
struct Triangles {
  explicit Triangles(const at::Tensor& square)
      : column(at::arange(square.size(-1), square.options().dtype(at::kLong))),
        row(column.unsqueeze(1)),
        lower(row.ge(column).to(square.dtype())),
        below(row.gt(column).to(square.dtype())) {}

  // Inverts I plus the part of `a` below its diagonal, in diagonal blocks that double in size. This
  // is as stable as substitution.
  at::Tensor Invert(const at::Tensor& a) const {
    const at::Tensor distance = row.bitwise_xor(column) * row.gt(column);
    at::Tensor inverse =
        at::addcmul(lower - below, a, distance.eq(1).to(a.dtype()), -1).contiguous();
    for (int64_t size = 2; size < a.size(-1); size *= 2) {
      const at::Tensor joining = a * (distance.ge(size) & distance.lt(2 * size));
      inverse.sub_(inverse.matmul(joining).matmul(inverse));
    }
    return inverse;
  }

  at::Tensor column, row;   // Indices.
  at::Tensor lower, below;  // Ones with and without the diagonal.
};

}  // namespace

ChunkPasses::ChunkPasses(const at::Tensor& values, Form form)
    : length_(values.size(1)),
      heads_(values.size(2)),
      rows_(std::min(length_, kernels::kDeltaChunk)),
      by_kernels_(form == Form::kGpuKernel) {}

at::Tensor ChunkPasses::Empty(const at::Tensor& x) const {
  return at::empty(
      {x.size(0), heads_, CeilDiv(length_, rows_), rows_, x.dim() == 4 ? x.size(3) : 1},
      x.options().dtype(at::toOpMathType(x.scalar_type())));
}

gpu::ChunkedTokens ChunkPasses::Describe(const at::Tensor& tokens, const at::Tensor& chunks,
                                         const NormalizedChunks& normalized) const {
  const int64_t width = chunks.size(4);
  return {.tokens = MatrixOf(tokens),
          .chunks = DataOf<float>(chunks),
          .length = length_,
          .padded = RoundUp(length_, rows_),
          .heads = heads_,
          .copies = heads_ * width / tokens.size(1),
          .width = static_cast<int>(width),
          .scale = static_cast<float>(normalized.scale),
          .factors = DataOf<float>(normalized.factors)};
}

void ChunkPasses::LaunchSplit(const at::Tensor& x, const NormalizedChunks& chunks) const {
  const at::Tensor tokens = AsRows(x.flatten(2));
  Launch(gpu::SplitChunks{Describe(tokens, chunks.values, chunks)}, {chunks.values, tokens});
}

at::Tensor ChunkPasses::Split(const at::Tensor& x) const {
  at::Tensor chunks = Empty(x);
  if (by_kernels_) {
    LaunchSplit(x, {.values = chunks});
    return chunks;
  }
  const at::Tensor padded =
      chunks.view({x.size(0), x.size(2), -1, RoundUp(length_, rows_), chunks.size(4)});
  padded.slice(3, 0, length_)
      .copy_((x.dim() == 4 ? x : x.unsqueeze(3)).transpose(1, 2).unsqueeze(2));
  padded.slice(3, length_).zero_();
  return chunks;
}

NormalizedChunks ChunkPasses::SplitNormalized(const at::Tensor& x, double scale) const {
  NormalizedChunks result{.scale = scale};
  if (by_kernels_) {
    result.values = Empty(x);
    result.factors = at::empty(Resized(result.values.sizes(), 4, 1), result.values.options());
    LaunchSplit(x, result);
    return result;
  }
  result.values = Split(x);
  const at::Tensor norms = at::linalg_vector_norm(result.values, 2, {-1}, /*keepdim=*/true);
  result.factors = (norms.square() + kernels::kDeltaEpsilon).rsqrt() * scale;
  result.values.mul_(result.factors);
  return result;
}

at::Tensor ChunkPasses::Join(at::Tensor x, const at::Tensor& like,
                             const NormalizedChunks& normalized) const {
  at::Tensor joined = at::empty(like.sizes(), like.options());
  const auto& [values, factors, scale] = normalized;
  if (by_kernels_) {
    x = Packed(x);
    Launch(gpu::JoinChunks{Describe(AsMatrix(joined.flatten(2)), x, normalized),
                           DataOf<float>(values)},
           {x, values, joined});
    return joined;
  }
  if (values.defined()) x.addcmul_(values, RowDots(values, x), -1 / (scale * scale)).mul_(factors);
  if (like.size(2) < heads_) x = x.unflatten(1, {like.size(2), -1}).sum(2);
  return joined.copy_(x.flatten(2, 3).narrow(2, 0, length_).transpose(1, 2).view(like.sizes()));
}

at::Tensor ChunkPasses::RowDots(const at::Tensor& a, const at::Tensor& b) const {
  if (!by_kernels_) return (a * b).sum(-1, /*keepdim=*/true);
  const at::Tensor left = AsRows(a);
  const at::Tensor right = AsRows(b);
  at::Tensor dots = at::empty(Resized(a.sizes(), a.dim() - 1, 1), a.options());
  Launch(gpu::RowDots{MatrixOf(left), MatrixOf(right), DataOf<float>(dots)}, {left, right, dots});
  return dots;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> ChunkPasses::Decays(
    const at::Tensor& log_decay, const at::Tensor& beta, const at::Tensor& kk,
    const at::Tensor& known_inverse) const {
  const bool inverts = !known_inverse.defined();
  if (by_kernels_) {
    const at::Tensor d = at::empty(kk.sizes(), kk.options());
    const at::Tensor gamma = at::empty_like(beta);
    const at::Tensor products = inverts ? kk : at::Tensor();
    const at::Tensor inverse = inverts ? at::empty_like(d) : at::Tensor();
    Launch(gpu::ChunkDecays{static_cast<unsigned>(beta.numel() / rows_), static_cast<int>(rows_),
                            DataOf<float>(log_decay), DataOf<float>(beta), DataOf<float>(products),
                            DataOf<float>(d), DataOf<float>(gamma), DataOf<float>(inverse)},
           {d, products, inverse});
    return {d, gamma, inverts ? inverse : known_inverse};
  }
  const Triangles ones(kk);
  // The exponential of this is 0 too, and unlike -infinity it can be multiplied by 0.
  const at::Tensor finite = log_decay.clamp_min(-1e4);
  const at::Tensor d = ones.lower.matmul(finite * ones.below).exp() * ones.lower;
  return {d, ones.lower.matmul(finite).exp(), inverts ? ones.Invert(beta * d * kk) : known_inverse};
}

// Token t's log decay is a term of log gamma[i] for i >= t, and of log D[i, j] for j < t <= i.
at::Tensor ChunkPasses::DecaysBackward(const at::Tensor& d, const at::Tensor& beta,
                                       const at::Tensor& qk, const at::Tensor& kk,
                                       ChunkGradients& gradients) const {
  auto& [dqk, dkk, dbeta, dlog_gamma, dlog_delta] = gradients;
  if (by_kernels_) {
    at::Tensor dlog_decay = at::empty_like(beta);
    for (at::Tensor* x : {&dqk, &dkk, &dbeta, &dlog_gamma, &dlog_delta}) *x = x->contiguous();
    Launch(
        gpu::ChunkDecaysBackward{static_cast<unsigned>(beta.numel() / rows_),
                                 static_cast<int>(rows_), DataOf<float>(d), DataOf<float>(beta),
                                 DataOf<float>(qk), DataOf<float>(kk), DataOf<float>(dlog_gamma),
                                 DataOf<float>(dlog_delta), DataOf<float>(dqk), DataOf<float>(dkk),
                                 DataOf<float>(dbeta), DataOf<float>(dlog_decay)},
        {d, qk, kk, dqk, dqk, dkk, dkk});
    return dlog_decay;
  }
  const Triangles ones(kk);
  const at::Tensor through_a = dkk.neg() * d * ones.below;
  dbeta += RowDots(through_a, kk);
  dkk = beta * through_a;
  const at::Tensor dlog_d = (dqk.mul_(d) * qk).addcmul_(dkk, kk);
  dlog_d.narrow(3, rows_ - 1, 1).add_(dlog_delta.mT());
  dkk = dkk + dkk.mT();
  return ((dlog_d.matmul(ones.below.t()) + dlog_gamma) * ones.lower).sum(3).unsqueeze(4);
}

}  // namespace tessera::ops
