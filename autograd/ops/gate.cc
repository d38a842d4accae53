#include "kernels/cpu/gate.h"

#include <ATen/ATen.h>

#include <functional>

#include "autograd/differentiable.h"
#include "autograd/ops/adjacent.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

using kernels::GatedRows;
using kernels::Gating;

// `inputs` are the gate and the values as matrices, and an optional scale for each row.
GatedRows GateArguments(const Tensors& inputs, Gating gating) {
  return {gating, MatrixOf(inputs[0]), MatrixOf(inputs[1]), DataOf<float>(inputs[2])};
}

// Whether the GPU kernels can take the result, or its gradient, in column-major order.
bool CanTranspose(const Tensors& inputs) {
  return IsOnGpu(inputs[0]) && IsAligned(inputs[0]) && IsAligned(inputs[1]) &&
         inputs[0].size(0) % gpu::kPackSize == 0 && inputs[0].size(1) > 1;
}

// Calls `body` on a CPU's threads, each with some rows of `all`.
void ForGatedRows(const GatedRows& all, const std::function<void(const GatedRows&, Range)>& body) {
  ForRows(all.gate.rows, all.gate.columns, [&](Range rows) {
    body({all.gating, all.gate.Rows(rows), all.values.Rows(rows),
          all.scales != nullptr ? all.scales + rows.begin : nullptr},
         rows);
  });
}

// If the gate and the values came from one fused matmul, their gradients are laid out side by side,
// so that the matmul's backward is fused too.
Tensors GateBackward(const Backward& in, Gating gating) {
  const Tensors inputs = {AsRows(in.saved[0]), AsRows(in.saved[1]), in.saved[2]};
  at::Tensor dy = AsMatrix(in.grads[0]);
  if (!IsAligned(dy.t()) || !CanTranspose(inputs)) dy = AsRows(dy);
  const auto empty = [&](int64_t parts) {
    return at::empty({dy.size(0), parts * dy.size(1)}, dy.options());
  };
  const Tensors grads =
      IsBeside(inputs[0], inputs[1]) ? empty(2).chunk(2, 1) : Tensors{empty(1), empty(1)};
  const gpu::GateBackward call{GateArguments(inputs, gating), MatrixOf(dy), MatrixOf(grads[0]),
                               MatrixOf(grads[1])};
  if (IsOnGpu(dy)) {
    Launch(call, {dy, inputs[0], inputs[1], inputs[2], grads[0], grads[1]});
  } else {
    Launch({dy, inputs[0], inputs[1], grads[0], grads[1]}, {}, [&] {
      ForGatedRows(call.in, [&](const GatedRows& some, Range rows) {
        kernels::GateBackward(some, call.dy.Rows(rows), call.dgate.Rows(rows),
                              call.dvalues.Rows(rows));
      });
    });
  }
  return {grads[0].view(in.grads[0].sizes()), grads[1].view(in.grads[0].sizes())};
}

at::Tensor Gated(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& scales,
                 Gating gating, bool by_channel) {
  CheckDevices({gate, values, scales});
  const Tensors inputs = {AsRows(gate), AsRows(values), scales};
  const at::Tensor y = by_channel && CanTranspose(inputs)
                           ? at::empty(inputs[0].t().sizes(), gate.options()).t()
                           : at::empty(inputs[0].sizes(), gate.options());
  const gpu::Gate call{GateArguments(inputs, gating), MatrixOf(y)};
  if (IsOnGpu(gate)) {
    Launch(call, {inputs[0], inputs[1], scales, y});
  } else {
    Launch({inputs[0], inputs[1], y}, {}, [&] {
      ForGatedRows(call.in, [&](const GatedRows& some, Range rows) {
        kernels::Gate(some, call.y.Rows(rows));
      });
    });
  }
  return Differentiable("Gate", {gate, values}, {y.view(gate.sizes())}, inputs,
                        [=](const Backward& in) { return GateBackward(in, gating); })[0];
}

void CheckAlike(const at::Tensor& gate, const at::Tensor& values) {
  TORCH_CHECK(gate.dim() > 0 && gate.sizes() == values.sizes() && gate.dtype() == values.dtype(),
              "A gate of ", gate.dtype(), " ", gate.sizes(), " does not fit values of ",
              values.dtype(), " ", values.sizes());
}

}  // namespace

at::Tensor Activate(Activation activation, const at::Tensor& x) {
  if (activation == Activation::kSilu) return at::silu(x);
  if (activation != Activation::kClampedSilu) {
    return at::gelu(x, activation == Activation::kGeluTanh ? "tanh" : "none");
  }
  const at::Tensor clamped = x.clamp_max(kernels::kClampLimit);
  return clamped * (clamped * kernels::kClampedSlope).sigmoid();
}

at::Tensor Glu(Activation activation, const at::Tensor& gate, const at::Tensor& up,
               Kernels kernels) {
  CheckAlike(gate, up);
  const bool clamps = activation == Activation::kClampedSilu;
  if (activation == Activation::kGelu || Choose(Op::kGate, kernels, gate) == Form::kReference) {
    return Activate(activation, gate) *
           (clamps ? up.clamp(-kernels::kClampLimit, kernels::kClampLimit) + 1 : up);
  }
  const Gating smooth = activation == Activation::kSilu ? Gating::kSilu : Gating::kGeluTanh;
  return Gated(gate, up, {}, clamps ? Gating::kClampedSilu : smooth, /*by_channel=*/false);
}

at::Tensor Gate(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& mask,
                Kernels kernels, bool by_channel) {
  CheckAlike(gate, values);
  TORCH_CHECK(!mask.defined() || mask.sizes().equals(Resized(gate.sizes(), gate.dim() - 1, 1)),
              "A gate of shape ", gate.sizes(), " cannot use a mask of shape ", mask.sizes());
  if (Choose(Op::kGate, kernels, gate) != Form::kReference) {
    return Gated(gate, values, mask.defined() ? Dense(mask).to(at::kFloat) : mask, Gating::kSigmoid,
                 by_channel);
  }
  const at::Tensor y = gate.sigmoid() * values;
  return mask.defined() ? y * mask.detach() : y;
}

}  // namespace tessera::ops
