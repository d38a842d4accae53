#include "autograd/ops/delta_rule.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>

#include "autograd/differentiable.h"
#include "autograd/ops/batched_delta_rule.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/delta_rule.h"
#include "kernels/delta_rule.h"

namespace tessera::ops {
namespace {

// In this file, `x` is the tensors of DeltaRuleInputs in their order, or their gradients.

Tensors ReferenceDeltaRule(const Tensors& x) {
  const auto unit_rows = [&](const at::Tensor& heads) {
    const at::Tensor wide = Widened(heads).repeat_interleave(x[2].size(2) / heads.size(2), 2);
    return (wide * (wide.square().sum(3, /*keepdim=*/true) + kernels::kDeltaEpsilon).rsqrt())
        .unsqueeze(3)
        .unbind(1);
  };
  // For each token, [batch, heads, 1, width].
  const Tensors q = unit_rows(x[0]);
  const Tensors k = unit_rows(x[1]);
  const Tensors v = Widened(x[2]).unsqueeze(3).unbind(1);
  const Tensors decay = x[3].exp().unsqueeze(3).unsqueeze(4).unbind(1);
  const Tensors beta = x[4].unsqueeze(3).unsqueeze(4).unbind(1);
  at::Tensor state = x[5];
  Tensors outputs;
  for (size_t t = 0; t < q.size(); ++t) {
    state = state * decay[t];
    state = state + k[t].mT() * (beta[t] * (v[t] - k[t].matmul(state)));
    outputs.push_back(q[t].matmul(state).squeeze(2));
  }
  return {(at::stack(outputs, 1) / std::sqrt(x[0].size(3))).to(x[2].dtype()), state};
}

// One sample's key head with its value heads, in contiguous tensors [batch, sequence, heads, ...].
struct KeyHead {
  kernels::Matrix Of(const at::Tensor& x) const {
    const int64_t width = x.numel() / (x.size(0) * x.size(1) * count);
    const int64_t first = (index / count * x.size(1) * count + index % count) * width;
    return {static_cast<std::byte*>(x.data_ptr()) + first * x.element_size(),
            x.scalar_type() == at::kBFloat16,
            x.size(1),
            width,
            count * width,
            1};
  }
  kernels::DeltaHeads Of(const Tensors& x) const {
    return {Of(x[0]), Of(x[1]), Of(x[2]), Of(x[3]), Of(x[4])};
  }
  // Its part of a tensor that has all samples' key heads in turn, or null if that is undefined.
  float* StatesIn(const at::Tensor& states) const {
    if (!states.defined()) return nullptr;
    return At<float>(states, index * (states.numel() / (states.size(0) * count)));
  }

  int64_t index;  // Among those of all samples.
  int64_t count;  // In a sample.
};

// For the planner, the kernel multiplies each token by this many matrices the size of a state, and
// by this many triangles of a chunk.
Cost DeltaRuleCost(const Tensors& x, int64_t states, int64_t triangles) {
  return {Cost::Kind::kAttention,
          static_cast<double>(x[2].numel()) *
              static_cast<double>(2 * states * x[1].size(3) + triangles * kernels::kDeltaChunk)};
}

template <typename Visit>
void ForEachKeyHead(const at::Tensor& key, const Visit& visit) {
  ParallelFor(key.size(0) * key.size(2), 1, [&](Range own) {
    for (int64_t index = own.begin; index < own.end; ++index) visit(KeyHead{index, key.size(2)});
  });
}

// `in.saved` is the first five inputs, and the state before each chunk.
Tensors DeltaRuleBackwardOnCpu(const Backward& in) {
  Tensors x;
  Tensors grads;
  for (size_t i = 0; i < 5; ++i) {
    x.push_back(Dense(in.saved[i]));
    grads.push_back(at::empty(x[i].sizes(), x[i].options()));
  }
  grads.push_back(in.grads[1].clone(at::MemoryFormat::Contiguous));
  const at::Tensor states = Dense(in.saved[5]);
  const at::Tensor doutput = Dense(in.grads[0]);
  Launch({states, x[0], x[1], x[2], doutput, grads[0], grads[1], grads[2]}, DeltaRuleCost(x, 7, 11),
         [&] {
           ForEachKeyHead(x[1], [&](const KeyHead& head) {
             kernels::DeltaRuleBackward(head.Of(x), head.StatesIn(states), head.Of(doutput),
                                        head.Of(grads), head.StatesIn(grads[5]));
           });
         });
  return grads;
}

Tensors DeltaRuleOnCpu(const Tensors& inputs) {
  Tensors x(5);
  std::transform(inputs.begin(), inputs.begin() + 5, x.begin(), Dense);
  const at::Tensor output = at::empty(x[2].sizes(), x[2].options());
  const at::Tensor state = inputs[5].detach().clone(at::MemoryFormat::Contiguous);
  at::Tensor states;
  if (at::GradMode::is_enabled() && std::ranges::any_of(inputs, &at::Tensor::requires_grad)) {
    const int64_t chunks = CeilDiv(output.size(1), kernels::kDeltaChunk);
    states = at::empty(Resized(state.sizes(), 1, state.size(1) * chunks), state.options());
  }
  Launch({state, states, x[0], x[1], x[2], output}, DeltaRuleCost(x, 3, 4), [&] {
    ForEachKeyHead(x[1], [&](const KeyHead& head) {
      kernels::DeltaRule(head.Of(x), head.Of(output), head.StatesIn(state), head.StatesIn(states));
    });
  });
  return Differentiable("GatedDeltaRule", inputs, {output, state}, Joined(x, {states}),
                        DeltaRuleBackwardOnCpu);
}

Tensors CheckedWithState(const DeltaRuleInputs& inputs) {
  const auto& [query, key, value, log_decay, beta, state] = inputs;
  TORCH_CHECK(
      key.dim() == 4 && value.dim() == 4 && query.sizes() == key.sizes() &&
          value.sizes().slice(0, 2) == key.sizes().slice(0, 2) && key.size(2) > 0 &&
          key.size(3) > 0 && value.size(2) % key.size(2) == 0 && value.size(2) > 0 &&
          value.size(3) > 0 && query.dtype() == value.dtype() && key.dtype() == value.dtype(),
      "The delta rule cannot take queries of ", query.dtype(), " ", query.sizes(), ", keys of ",
      key.dtype(), " ", key.sizes(), " and values of ", value.dtype(), " ", value.sizes());
  const at::TensorOptions wide = value.options().dtype(at::toOpMathType(value.scalar_type()));
  const auto check = [&](const char* name, const at::Tensor& x, at::IntArrayRef shape) {
    TORCH_CHECK(x.sizes() == shape && x.dtype() == wide.dtype(), "The delta rule needs its ", name,
                " as ", wide.dtype(), " ", shape, ", but got ", x.dtype(), " ", x.sizes());
    return x;
  };
  CheckDevices({query, key, value, log_decay, beta, state});
  const std::vector<int64_t> shape = {value.size(0), value.size(2), key.size(3), value.size(3)};
  return {query,
          key,
          value,
          check("log_decay", log_decay, value.sizes().slice(0, 3)),
          check("beta", beta, value.sizes().slice(0, 3)),
          state.defined() ? check("state", state, shape) : at::zeros(shape, wide)};
}

}  // namespace

DeltaRuleResult GatedDeltaRule(const DeltaRuleInputs& inputs, Kernels kernels) {
  const Tensors x = CheckedWithState(inputs);
  if (x[2].numel() == 0) {
    // A rank without tokens must still reach the collectives behind each input in backward.
    const at::Tensor zero = x[0].sum() + x[1].sum() + x[2].sum() + x[3].sum() + x[4].sum();
    return {x[2] + zero, x[5] + zero};
  }
  const Form form = Choose(Op::kDeltaRule, kernels, x[1]);
  Tensors y;
  if (form == Form::kReference) {
    y = ReferenceDeltaRule(x);
  } else {
    y = form == Form::kCpuKernel ? DeltaRuleOnCpu(x) : BatchedDeltaRule(x, form);
  }
  return {y[0], y[1]};
}

}  // namespace tessera::ops
