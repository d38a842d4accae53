#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/ops/dispatch.h"
#include "autograd/ops/ops.h"

namespace tessera::ops {

at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  Kernels kernels) {
  if (!UsesKernel(kernels, x) || x.scalar_type() != at::kBFloat16 ||
      kernels::HasBFloat16Instructions()) {
    return at::linear(x, weight, bias);
  }
  // Without bfloat16 instructions a float32 product is much the faster. Only bfloat16 is saved.
  const at::Tensor y = at::linear(Widened(x.detach()), Widened(weight.detach()),
                                  bias.defined() ? Widened(bias.detach()) : bias);
  const auto backward = [](const Backward& in) {
    const at::Tensor dy = Widened(in.grads[0]);
    const at::Tensor& input = in.saved[0];
    const at::Tensor rows = dy.reshape({input.numel() / input.size(-1), dy.size(-1)});
    Tensors grads(3);  // Autograd rounds them to bfloat16.
    if (in.wanted[0]) grads[0] = dy.matmul(Widened(in.saved[1]));
    if (in.wanted[1]) grads[1] = rows.t().mm(Widened(input).reshape({-1, input.size(-1)}));
    if (in.wanted[2]) grads[2] = rows.sum(0);
    return grads;
  };
  return Differentiable("Linear", {x, weight, bias}, {y.to(x.dtype())}, {x, weight}, backward)[0];
}

}  // namespace tessera::ops
