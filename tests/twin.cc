#include "tests/twin.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "tests/ranks.h"

namespace tessera {
namespace {

// The output, and then each input's gradient.
Tensors Evaluate(const Operation& operation, const Tensors& values, at::ScalarType dtype,
                 Kernels kernels) {
  Tensors inputs;
  for (const at::Tensor& value : values) {
    inputs.push_back(value.to(at::kBFloat16).to(dtype).requires_grad_());
  }
  const at::Tensor y = operation(inputs, kernels);
  y.backward(Distinct(y.sizes(), 99).to(at::kBFloat16).to(y.dtype()));
  Tensors results = {y.detach().to(at::kDouble)};
  for (const at::Tensor& input : inputs) results.push_back(input.grad().to(at::kDouble));
  return results;
}

}  // namespace

void ExpectTwinIn(at::ScalarType dtype, const Operation& operation, const Tensors& values,
                  double roundings) {
  const Tensors exact = Evaluate(operation, values, at::kDouble, Kernels::kAten);
  const Tensors fast = Evaluate(operation, values, dtype, Kernels::kFast);
  const double precision = dtype == at::kFloat ? 2e-6 : 0x1p-8 * roundings;
  for (size_t i = 0; i < exact.size(); ++i) {
    const at::Tensor finite = exact[i].nan_to_num(0, 0, 0);
    const double scale = finite.numel() > 0 ? finite.abs().max().item<double>() : 0;
    EXPECT_TRUE(Near(fast[i].nan_to_num(0, 1, -1), exact[i].nan_to_num(0, 1, -1),
                     precision * std::max(scale, 1.0)))
        << "result " << i << " for input shape " << values[0].sizes();
  }
}

}  // namespace tessera
