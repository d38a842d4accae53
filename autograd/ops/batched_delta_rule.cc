#include "autograd/ops/batched_delta_rule.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>

#include "autograd/ops/kernel_args.h"
#include "kernels/delta_rule.h"

namespace tessera::ops {
namespace {

at::Tensor RowDots(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
}

at::Tensor InverseNorms(const at::Tensor& rows) {
  return (at::linalg_vector_norm(rows, 2, {-1}, /*keepdim=*/true).square() + kernels::kDeltaEpsilon)
      .rsqrt();
}

// Adds the matmuls of `a` and `b` to the contiguous `sum`, without a further pass.
at::Tensor AddMatmul(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  sum.flatten(0, 2).baddbmm_(a.flatten(0, 2), b.flatten(0, 2));
  return sum;
}

// What can be computed of every chunk at once, without its state. The names are those of
// kernels/delta_rule.h. Each is [batch, heads, chunks, tokens of a chunk, columns], in at least
// float32. The last chunk is padded with tokens that change nothing.
struct ChunkTerms {
  // `known_inverse` is that of an earlier instance, or undefined.
  explicit ChunkTerms(const Tensors& inputs, const at::Tensor& known_inverse = {})
      : length(inputs[2].size(1)),
        heads(inputs[2].size(2)),
        rows(std::min(length, kernels::kDeltaChunk)),
        scale(1 / std::sqrt(static_cast<double>(inputs[0].size(3)))),
        q(InChunks(inputs[0])),
        k(InChunks(inputs[1])),
        beta(InChunks(inputs[4].unsqueeze(3))),
        q_factors(InverseNorms(q) * scale),
        k_factors(InverseNorms(k)) {
    q.mul_(q_factors);
    k.mul_(k_factors);
    const at::Tensor column = at::arange(rows, q.options().dtype(at::kLong));
    const at::Tensor row = column.unsqueeze(1);
    lower = row.ge(column).to(q.dtype());
    below = row.gt(column).to(q.dtype());
    // The exponential of this is 0 too, and unlike -infinity it can be multiplied by 0.
    const at::Tensor log_decay = InChunks(inputs[3].unsqueeze(3)).clamp_min(-1e4);
    d = lower.matmul(log_decay * below).exp() * lower;
    gamma = lower.matmul(log_decay).exp();
    delta = d.select(3, rows - 1).unsqueeze(4);
    decays = gamma.narrow(3, rows - 1, 1).contiguous();
    qk = q.matmul(k.mT());
    kk = k.matmul(k.mT());
    inverse = known_inverse;
    if (inverse.defined()) return;

    // Inverts I + A in diagonal blocks that double in size. This is as stable as substitution.
    const at::Tensor a = beta * d * kk;
    const at::Tensor distance = row.bitwise_xor(column) * row.gt(column);
    inverse = at::addcmul(lower - below, a, distance.eq(1).to(a.dtype()), -1).contiguous();
    for (int64_t size = 2; size < rows; size *= 2) {
      const at::Tensor joining = a * (distance.ge(size) & distance.lt(2 * size));
      inverse.sub_(inverse.matmul(joining).matmul(inverse));
    }
  }

  // A copy of [batch, sequence, heads or key heads, width].
  at::Tensor InChunks(const at::Tensor& x) const {
    const at::Tensor padded =
        at::empty({x.size(0), x.size(2), heads / x.size(2), RoundUp(length, rows), x.size(3)},
                  x.options().dtype(at::toOpMathType(x.scalar_type())));
    padded.slice(3, 0, length).copy_(x.transpose(1, 2).unsqueeze(2));
    padded.slice(3, length).zero_();
    return padded.view({x.size(0), heads, -1, rows, x.size(3)});
  }

  // Back to the shape and dtype of `like`, with a sum over the heads that share one of its heads.
  at::Tensor InSequence(at::Tensor x, const at::Tensor& like) const {
    if (like.size(2) < heads) x = x.unflatten(1, {like.size(2), -1}).sum(2);
    return at::empty(like.sizes(), like.options())
        .copy_(x.flatten(2, 3).narrow(2, 0, length).transpose(1, 2).view(like.sizes()));
  }

  // U is the inverse times beta * V, plus this times the state.
  at::Tensor StateToUpdates() const { return inverse.matmul(k * (beta * gamma).neg()); }

  int64_t length;
  int64_t heads;
  int64_t rows;
  double scale;
  at::Tensor q, k, beta;
  at::Tensor q_factors, k_factors;  // By which `q` and `k` were normalized.
  at::Tensor lower, below;          // [rows, rows]: ones with and without the diagonal.
  at::Tensor d, gamma, delta;
  at::Tensor decays;  // The last gamma of each chunk.
  at::Tensor qk, kk;
  at::Tensor inverse;  // Of I + A.
};

// See gpu::DeltaScan. `updates`, `states` and `state` are contiguous, and change in place.
void ScanChunks(Form form, bool is_backward, const at::Tensor& readers, const at::Tensor& writers,
                const at::Tensor& decays, const at::Tensor& updates, const at::Tensor& states,
                const at::Tensor& state) {
  const int64_t chunks = updates.size(2);
  if (form == Form::kGpuKernel) {
    const Tensors dense = {readers.contiguous(), writers.contiguous()};
    const auto count = [](int64_t size) { return static_cast<int>(size); };
    Launch(
        gpu::DeltaScan{count(state.size(0) * state.size(1)), count(chunks), count(updates.size(3)),
                       count(state.size(2)), count(state.size(3)), is_backward,
                       DataOf<float>(dense[0]), DataOf<float>(dense[1]), DataOf<float>(decays),
                       DataOf<float>(updates), DataOf<float>(states), DataOf<float>(state)},
        {updates, updates, dense[0], dense[1], states},
        {Cost::Kind::kMatmul, 4 * static_cast<double>(updates.numel() * state.size(2))});
    return;
  }
  for (int64_t step = 0; step < chunks; ++step) {
    const auto own = [&](const at::Tensor& x) {
      return x.select(2, is_backward ? chunks - 1 - step : step);
    };
    at::Tensor added = own(writers).mT().matmul(own(updates).add_(own(readers).matmul(state)));
    if (is_backward) added += own(states);
    own(states).copy_(state);
    state.mul_(own(decays)).add_(added);
  }
}

// `in.saved` is the first five inputs, the state before each chunk, and the inverses.
Tensors BatchedDeltaBackward(const Backward& in, Form form) {
  const ChunkTerms c(in.saved, in.saved[6]);
  const at::Tensor& states = in.saved[5];
  const at::Tensor doutput = c.InChunks(in.grads[0]);
  const at::Tensor dqs = c.gamma * doutput;
  const at::Tensor du = (c.d * c.qk).mT().matmul(doutput).contiguous();
  const at::Tensor dstates = c.q.mT().matmul(dqs).contiguous();  // Then of the state after a chunk.
  const at::Tensor dstate = in.grads[1].clone(at::MemoryFormat::Contiguous);
  ScanChunks(form, /*is_backward=*/true, c.k * c.delta, c.StateToUpdates(), c.decays, du, dstates,
             dstate);

  const at::Tensor ks = c.k.matmul(states);
  const at::Tensor errors = c.InChunks(in.saved[2]).addcmul_(c.gamma, ks, -1);
  const at::Tensor u = c.inverse.matmul(c.beta * errors);
  const at::Tensor dscaled = c.inverse.mT().matmul(du);  // Of beta * errors.
  const at::Tensor dv = c.beta * dscaled;
  const at::Tensor dks = dv * c.gamma.neg();
  const at::Tensor through_a = dscaled.matmul(u.mT()).neg() * c.d * c.below;
  const at::Tensor dkk = c.beta * through_a;
  const at::Tensor dqk = doutput.matmul(u.mT()) * c.d;
  // So far only through the chunk's state, and through the next chunk's.
  const at::Tensor dq = dqs.matmul(states.mT()).contiguous();
  const at::Tensor dk = (c.delta * u).matmul(dstates.mT()).contiguous();

  // Token t's log decay is a term of log gamma[i] for i >= t, and of log D[i, j] for j < t <= i.
  const at::Tensor dlog_gamma = RowDots(c.q, dq) + RowDots(ks, dks);
  const at::Tensor dlog_d = (dqk * c.qk).addcmul_(dkk, c.kk);
  dlog_gamma.narrow(3, c.rows - 1, 1)
      .add_(c.decays * RowDots(states.flatten(3), dstates.flatten(3)).unsqueeze(4));
  dlog_d.narrow(3, c.rows - 1, 1).add_(RowDots(c.k, dk).mT());
  const at::Tensor dlog_decay = ((dlog_d.matmul(c.below.t()) + dlog_gamma) * c.lower).sum(3);

  AddMatmul(dq, dqk, c.k);
  AddMatmul(dk, dks, states.mT());
  AddMatmul(dk, dqk.mT(), c.q);
  AddMatmul(dk, dkk + dkk.mT(), c.k);
  dq.addcmul_(c.q, RowDots(c.q, dq), -1 / (c.scale * c.scale)).mul_(c.q_factors);
  dk.addcmul_(c.k, RowDots(c.k, dk), -1).mul_(c.k_factors);
  return {c.InSequence(dq, in.saved[0]),
          c.InSequence(dk, in.saved[1]),
          c.InSequence(dv, in.saved[2]),
          c.InSequence(dlog_decay, in.saved[3]),
          c.InSequence(RowDots(dscaled, errors) + RowDots(through_a, c.kk), in.saved[4]),
          dstate};
}

}  // namespace

Tensors BatchedDeltaRule(const Tensors& inputs, Form form) {
  Tensors saved = inputs;
  Tensors results;
  {
    const at::NoGradGuard no_grad;
    const ChunkTerms c(inputs);
    const at::Tensor state = inputs[5].clone(at::MemoryFormat::Contiguous);
    const at::Tensor u = c.inverse.matmul(c.beta * c.InChunks(inputs[2])).contiguous();
    const at::Tensor states = at::empty(Resized(u.sizes(), 3, state.size(2)), u.options());
    ScanChunks(form, /*is_backward=*/false, c.StateToUpdates(), c.k * c.delta, c.decays, u, states,
               state);
    results = {c.InSequence(AddMatmul(c.q.matmul(states).contiguous().mul_(c.gamma), c.d * c.qk, u),
                            inputs[2]),
               state};
    saved[5] = states;
    saved.push_back(c.inverse);
  }
  return Differentiable("GatedDeltaRule", inputs, results, saved,
                        [form](const Backward& in) { return BatchedDeltaBackward(in, form); });
}

}  // namespace tessera::ops
