#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "autograd/differentiable.h"
#include "autograd/ops/dispatch.h"
#include "autograd/ops/ops.h"
#include "autograd/replay.h"

namespace tessera::ops {

// Without bfloat16 instructions a float32 product is much the faster.
at::ScalarType ProductType(const at::Tensor& x, Kernels kernels) {
  return UsesKernel(kernels, x) && !kernels::HasBFloat16Instructions() ? at::kFloat
                                                                       : x.scalar_type();
}

at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels) {
  const bool widens = ProductType(x, kernels) != x.scalar_type();  // Only bfloat16 is saved.
  if (!widens && !Replay::Keeps(Replay::Kind::kResult)) return at::linear(x, weight, bias);
  const auto operand = [widens](const at::Tensor& t) {
    if (!t.defined()) return t;
    return widens ? Widened(t.detach()) : t.detach();
  };
  const at::Tensor y = Replay::Costly(
      [&] { return at::linear(operand(x), operand(weight), operand(bias)).to(x.dtype()); });
  const auto backward = [operand](const Backward& in) {
    const at::Tensor dy = operand(in.grads[0]);
    const at::Tensor& input = in.saved[0];
    const int64_t count = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
    const at::Tensor rows = dy.reshape({count, dy.size(-1)});
    Tensors grads(3);  // Autograd rounds them to the inputs' dtype.
    if (in.wanted[0]) grads[0] = dy.matmul(operand(in.saved[1]));
    if (in.wanted[1]) grads[1] = rows.t().mm(operand(input).reshape({count, input.size(-1)}));
    if (in.wanted[2]) grads[2] = rows.sum(0);
    return grads;
  };
  return Differentiable("Linear", {x, weight, bias}, {y}, {x, weight}, backward)[0];
}

}  // namespace tessera::ops
