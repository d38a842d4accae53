#include "tests/support/reference.h"

#include <ATen/ATen.h>

#include "tests/support/ranks.h"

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

testing::AssertionResult IsNearReference(const at::Tensor& actual, const at::Tensor& exact,
                                         double precision) {
  if (actual.sizes() != exact.sizes()) return Near(actual, exact, 0);
  const at::Tensor a = actual.cpu().to(at::kDouble);
  const at::Tensor b = exact.cpu().to(at::kDouble);
  const at::Tensor finite = b.isfinite();
  if (!at::allclose(a.masked_fill(finite, 0), b.masked_fill(finite, 0), 0, 0, /*equal_nan=*/true)) {
    return testing::AssertionFailure()
           << "it is finite, or otherwise not, where the reference is not finite";
  }
  const at::Tensor expected = b.masked_fill(~finite, 0);
  const double scale = b.numel() > 0 ? expected.abs().max().item<double>() : 0;
  return Near(a.masked_fill(~finite, 0), expected, precision * scale);
}

void ExpectReferenceIn(at::ScalarType dtype, const Operation& operation, const Tensors& values,
                       double roundings) {
  const Tensors exact = Evaluate(operation, values, at::kDouble, Kernels::kAten);
  const Tensors fast = Evaluate(operation, values, dtype, Kernels::kFast);
  const double precision = dtype == at::kFloat ? 2e-6 : 0x1p-8 * roundings;
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_TRUE(IsNearReference(fast[i], exact[i], precision))
        << "result " << i << " for input shape " << values[0].sizes();
  }
}

}  // namespace tessera
