#include "autograd/ops/kernels/swiglu.h"

#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/ops/dispatch.h"
#include "autograd/ops/ops.h"
#include "autograd/ops/parallel_for.h"

namespace tessera::ops {
namespace {

Tensors SwiGluBackward(const Backward& in) {
  const at::Tensor dy = Dense(in.grads[0]);
  Tensors grads = {at::empty(dy.sizes(), dy.options()), at::empty(dy.sizes(), dy.options())};
  WithElement(dy, [&]<typename T>() {
    ForRows(dy.numel(), 1, [&](Range part) {
      const int64_t i = part.begin;
      kernels::SwiGluBackward(At<T>(dy, i), At<T>(in.saved[0], i), At<T>(in.saved[1], i),
                              part.size(), At<T>(grads[0], i), At<T>(grads[1], i));
    });
  });
  return grads;
}

}  // namespace

at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up, Kernels kernels) {
  TORCH_CHECK(gate.sizes() == up.sizes(), "SwiGLU needs two tensors of one shape, but got ",
              gate.sizes(), " and ", up.sizes());
  if (!UsesKernel(kernels, gate)) return at::silu(gate) * up;

  const Tensors inputs = {Dense(gate), Dense(up)};
  const at::Tensor y = at::empty(gate.sizes(), gate.options());
  WithElement(y, [&]<typename T>() {
    ForRows(y.numel(), 1, [&](Range part) {
      const int64_t i = part.begin;
      kernels::SwiGlu(At<T>(inputs[0], i), At<T>(inputs[1], i), part.size(), At<T>(y, i));
    });
  });
  return Differentiable("SwiGlu", {gate, up}, {y}, inputs, SwiGluBackward)[0];
}

}  // namespace tessera::ops
