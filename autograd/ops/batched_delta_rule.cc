#include "autograd/ops/batched_delta_rule.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cmath>
#include <tuple>

#include "autograd/ops/delta_chunks.h"
#include "autograd/ops/kernel_args.h"

namespace tessera::ops {
namespace {

// Adds the matmuls of `a` and `b` to the contiguous `sum`, without a further pass.
at::Tensor AddMatmul(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  sum.flatten(0, 2).baddbmm_(a.flatten(0, 2), b.flatten(0, 2));
  return sum;
}

// What can be computed of every chunk at once, without its state. The tensors are chunked, and the
// names are those of kernels/delta_rule.h.
struct ChunkTerms {
  // `known_inverse` is that of an earlier instance, or undefined.
  ChunkTerms(const ChunkPasses& passes, const Tensors& inputs, const at::Tensor& known_inverse = {})
      : queries(passes.SplitNormalized(inputs[0], 1 / std::sqrt(inputs[0].size(3)))),
        keys(passes.SplitNormalized(inputs[1], 1)),
        q(queries.values),
        k(keys.values),
        beta(passes.Split(inputs[4])),
        qk(q.matmul(k.mT()).contiguous()),
        kk(k.matmul(k.mT()).contiguous()) {
    std::tie(d, gamma, inverse) = passes.Decays(passes.Split(inputs[3]), beta, kk, known_inverse);
    delta = d.select(3, passes.rows() - 1).unsqueeze(4);
    decays = gamma.narrow(3, passes.rows() - 1, 1).contiguous();
    solver = inverse * beta.mT();
  }

  // U is the solver times V, plus this times the state.
  at::Tensor StateToUpdates() const { return (solver * gamma.mT().neg()).matmul(k); }

  NormalizedChunks queries, keys;
  at::Tensor q, k, beta;
  at::Tensor qk, kk;
  at::Tensor d, gamma, delta;
  at::Tensor decays;   // The last gamma of each chunk.
  at::Tensor inverse;  // Of I + A.
  at::Tensor solver;   // The inverse, whose columns are scaled by beta.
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
  const ChunkPasses passes(in.saved[2], form);
  const ChunkTerms c(passes, in.saved, in.saved[6]);
  const at::Tensor& states = in.saved[5];
  const at::Tensor doutput = passes.Split(in.grads[0]);
  const at::Tensor dqs = c.gamma * doutput;
  const at::Tensor du = (c.d * c.qk).mT().matmul(doutput).contiguous();
  const at::Tensor dstates = c.q.mT().matmul(dqs).contiguous();  // Then of the state after a chunk.
  const at::Tensor dstate = in.grads[1].clone(at::MemoryFormat::Contiguous);
  ScanChunks(form, /*is_backward=*/true, c.k * c.delta, c.StateToUpdates(), c.decays, du, dstates,
             dstate);

  const at::Tensor ks = c.k.matmul(states);
  const at::Tensor errors = passes.Split(in.saved[2]).addcmul_(c.gamma, ks, -1);
  const at::Tensor u = c.solver.matmul(errors);
  const at::Tensor dscaled = c.inverse.mT().matmul(du);  // Of beta * errors.
  const at::Tensor dv = c.beta * dscaled;
  const at::Tensor dks = dv * c.gamma.neg();
  // So far only through the chunk's state, and through the next chunk's.
  const at::Tensor dq = dqs.matmul(states.mT()).contiguous();
  const at::Tensor dk = (c.delta * u).matmul(dstates.mT()).contiguous();

  ChunkGradients g{.dqk = doutput.matmul(u.mT()),
                   .dkk = dscaled.matmul(u.mT()),
                   .dbeta = passes.RowDots(dscaled, errors),
                   .dlog_gamma = passes.RowDots(c.q, dq) + passes.RowDots(ks, dks),
                   .dlog_delta = passes.RowDots(c.k, dk)};
  g.dlog_gamma.narrow(3, passes.rows() - 1, 1)
      .addcmul_(c.decays, passes.RowDots(states.flatten(3), dstates.flatten(3)).unsqueeze(4));
  const at::Tensor dlog_decay = passes.DecaysBackward(c.d, c.beta, c.qk, c.kk, g);

  AddMatmul(dq, g.dqk, c.k);
  AddMatmul(dk, dks, states.mT());
  AddMatmul(dk, g.dqk.mT(), c.q);
  AddMatmul(dk, g.dkk, c.k);
  return {passes.Join(dq, in.saved[0], c.queries),
          passes.Join(dk, in.saved[1], c.keys),
          passes.Join(dv, in.saved[2]),
          passes.Join(dlog_decay, in.saved[3]),
          passes.Join(g.dbeta, in.saved[4]),
          dstate};
}

}  // namespace

Tensors BatchedDeltaRule(const Tensors& inputs, Form form) {
  Tensors saved = inputs;
  Tensors results;
  {
    const at::NoGradGuard no_grad;
    const ChunkPasses passes(inputs[2], form);
    const ChunkTerms c(passes, inputs);
    const at::Tensor state = inputs[5].clone(at::MemoryFormat::Contiguous);
    const at::Tensor u = c.solver.matmul(passes.Split(inputs[2])).contiguous();
    const at::Tensor states = at::empty(Resized(u.sizes(), 3, state.size(2)), u.options());
    ScanChunks(form, /*is_backward=*/false, c.StateToUpdates(), c.k * c.delta, c.decays, u, states,
               state);
    results = {passes.Join(AddMatmul(c.q.matmul(states).contiguous().mul_(c.gamma), c.d * c.qk, u),
                           inputs[2]),
               state};
    saved[5] = states;
    saved.push_back(c.inverse);
  }
  return Differentiable("GatedDeltaRule", inputs, results, saved,
                        [form](const Backward& in) { return BatchedDeltaBackward(in, form); });
}

}  // namespace tessera::ops
