#include "kernels/cpu/gate.h"

#include <ATen/ATen.h>

#include <array>

#include "autograd/differentiable.h"
#include "autograd/ops/adjacent.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

using kernels::Gating;

// `inputs` are the gate and the values as matrices, and an optional scale for each row.
gpu::GatedRows GateArguments(const Tensors& inputs, Gating gating) {
  return {gating, MatrixOf(inputs[0]), MatrixOf(inputs[1]), DataOf<float>(inputs[2])};
}

bool CanTranspose(const Tensors& inputs) {
  return IsAligned(inputs[0]) && IsAligned(inputs[1]) && inputs[0].size(0) % gpu::kPackSize == 0 &&
         inputs[0].size(1) > 1;
}

at::Tensor GatedOnGpu(const Tensors& inputs, Gating gating, bool by_channel) {
  const at::Tensor& gate = inputs[0];
  at::Tensor y = by_channel && CanTranspose(inputs)
                     ? at::empty({gate.size(1), gate.size(0)}, gate.options()).t()
                     : at::empty(gate.sizes(), gate.options());
  Launch(gpu::Gate{GateArguments(inputs, gating), MatrixOf(y)}, {gate, inputs[1], inputs[2], y});
  return y;
}

// If the gate and the values came from one fused matmul, their gradients are laid out side by side,
// so that the matmul's backward is fused too.
Tensors GateBackwardOnGpu(const Backward& in, Gating gating) {
  const Tensors inputs = {AsRows(in.saved[0]), AsRows(in.saved[1]), in.saved[2]};
  at::Tensor dy = AsMatrix(in.grads[0]);
  if (!IsAligned(dy.t()) || !CanTranspose(inputs)) dy = AsRows(dy);
  const auto empty = [&](int64_t parts) {
    return at::empty({dy.size(0), parts * dy.size(1)}, dy.options());
  };
  const Tensors grads =
      IsBeside(inputs[0], inputs[1]) ? empty(2).chunk(2, 1) : Tensors{empty(1), empty(1)};
  Launch(gpu::GateBackward{GateArguments(inputs, gating), MatrixOf(dy), MatrixOf(grads[0]),
                           MatrixOf(grads[1])},
         {dy, inputs[0], inputs[1], inputs[2], grads[0], grads[1]});
  return {grads[0].view(in.grads[0].sizes()), grads[1].view(in.grads[0].sizes())};
}

// Calls `visit` with each row of `inputs` (as for GateArguments) and a pointer to the same row in
// each of the `dense` tensors.
template <size_t kCount, typename Visit>
void ForEachRow(const Tensors& inputs, Gating gating, const std::array<at::Tensor, kCount>& dense,
                const Visit& visit) {
  Launch({inputs[0], inputs[1]}, {.bytes = kCount * BytesOf(dense[0])}, [&] {
    const int64_t width = inputs[0].size(1);
    const float* const scales = inputs[2].defined() ? At<float>(inputs[2]) : nullptr;
    WithElement(inputs[0], [&]<typename T>() {
      const T* const gate = FirstOf<T>(inputs[0]);
      const T* const values = FirstOf<T>(inputs[1]);
      const int64_t gate_stride = inputs[0].stride(0);
      const int64_t values_stride = inputs[1].stride(0);
      ForRows(inputs[0].size(0), width, [&](Range rows) {
        std::array<T*, kCount> places{};
        for (size_t i = 0; i < kCount; ++i) places[i] = At<T>(dense[i], rows.begin * width);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          visit(kernels::GatedRow<T>{gating, gate + row * gate_stride, values + row * values_stride,
                                     scales ? scales[row] : 1, width},
                places);
          for (T*& place : places) place += width;
        }
      });
    });
  });
}

Tensors GateBackwardOnCpu(const Backward& in, Gating gating) {
  const at::Tensor dy = Dense(in.grads[0]);
  Tensors grads = {at::empty(dy.sizes(), dy.options()), at::empty(dy.sizes(), dy.options())};
  ForEachRow({AsRows(in.saved[0]), AsRows(in.saved[1]), in.saved[2]}, gating,
             std::array{dy, grads[0], grads[1]}, [](const auto& row, const auto& places) {
               kernels::GateBackward(row, places[0], places[1], places[2]);
             });
  return grads;
}

at::Tensor Gated(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& scales,
                 Gating gating, bool by_channel) {
  CheckDevices({gate, values, scales});
  const Tensors inputs = {AsRows(gate), AsRows(values), scales};
  at::Tensor y;
  if (IsOnGpu(gate)) {
    y = GatedOnGpu(inputs, gating, by_channel).view(gate.sizes());
  } else {
    y = at::empty(gate.sizes(), gate.options());
    ForEachRow(inputs, gating, std::array{y},
               [](const auto& row, const auto& places) { kernels::Gate(row, places[0]); });
  }
  auto* const backward = IsOnGpu(gate) ? GateBackwardOnGpu : GateBackwardOnCpu;
  return Differentiable("Gate", {gate, values}, {y}, inputs,
                        [=](const Backward& in) { return backward(in, gating); })[0];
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
