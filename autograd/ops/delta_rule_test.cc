#include "autograd/ops/delta_rule.h"

#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "tests/support/linear_attention_cases.h"
#include "tests/support/soak.h"

namespace tessera {
namespace {

// The result, and then the inputs' gradients.
Tensors WithGradients(const Operation& operation, const Tensors& values, at::ScalarType dtype,
                      Kernels kernels) {
  Tensors inputs;
  for (const at::Tensor& x : values)
    inputs.push_back(x.to(at::kBFloat16).to(dtype).requires_grad_());
  const at::Tensor y = operation(inputs, kernels);
  const at::Tensor dy = Distinct(y.sizes(), 9).to(at::kBFloat16).to(dtype);
  return Joined({y.detach()}, torch::autograd::grad({y}, inputs, {dy}));
}

TEST(DeltaRuleTest, TheChunksInFloat64AreTheRecurrence) {
  for (const DeltaRuleCase& test : kDeltaRuleCases) {
    const auto results = [&](Kernels kernels) {
      return WithGradients(DeltaRuleCase::Run, test.Values(), at::kDouble, kernels);
    };
    const Tensors exact = results(Kernels::kAten);
    for (size_t i = 0; const at::Tensor& chunked : results(Kernels::kFast)) {
      EXPECT_TRUE(IsNearReference(chunked, exact[i++], 1e-13)) << i << " at " << test.length;
    }
  }
}

// The heads' log decays are about -1e-7, -1e-4, -50, and anything between. The last head's keys are
// nearly parallel and its betas near 1, which is the worst case for a chunk's triangular system.
TEST(DeltaRuleTest, BFloat16IsOneRoundingFromTheRecurrenceOverALongSequence) {
  const int64_t length = Soaks() ? 128'000 : 2'000;
  const Tensors values = {
      Distinct({1, length, 4, 8}),
      Distinct({1, length, 4, 8}, 1) + Values({0, 0, 0, 10}).unsqueeze(1),
      Distinct({1, length, 4, 8}, 2),
      Distinct({1, length, 4}, 3) * Values({0.5, 0.5, 0.5, 6}) + Values({-16, -9, 4, -7}),
      Distinct({1, length, 4}, 4) + Values({-9, 0, 0, 5})};
  const auto run = [](const Tensors& x, Kernels kernels) {
    const at::ScalarType wide = at::toOpMathType(x[0].scalar_type());
    return ops::GatedDeltaRule({x[0], x[1], x[2], -x[3].to(wide).exp(), x[4].to(wide).sigmoid()},
                               kernels)
        .output;
  };
  const Tensors exact = WithGradients(run, values, at::kDouble, Kernels::kAten);
  for (const ops::Form form : {ops::Form::kCpuKernel, ops::Form::kChunked}) {
    const ops::ForcedForm forced(ops::Op::kDeltaRule, form);
    const Tensors narrow = WithGradients(run, values, at::kBFloat16, Kernels::kFast);
    double largest = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      for (int head = 0; head < 4; ++head) {
        const at::Tensor wanted = exact[i].select(2, head);
        const at::Tensor actual = narrow[i].select(2, head);
        EXPECT_TRUE(IsNearReference(actual, wanted, 0x1p-8))
            << NameOf(form) << ", result " << i << ", head " << head;
        largest = std::max(largest, ((actual - wanted).norm() / wanted.norm()).item<double>());
      }
    }
    std::cout << "The largest relative error of " << NameOf(form) << " is " << largest << ".\n";
  }
}

TEST(DeltaRuleTest, InputsThatDoNotFitAreRefused) {
  const at::Tensor keys = at::zeros({1, 5, 2, 4});
  const at::Tensor gates = at::zeros({1, 5, 2});
  const auto error = [](const ops::DeltaRuleInputs& inputs) {
    return ErrorOf([&] { ops::GatedDeltaRule(inputs, Kernels::kFast); });
  };
  EXPECT_THAT(error({keys, keys, at::zeros({1, 5, 3, 4}), gates, gates}),
              testing::HasSubstr("values of float [1, 5, 3, 4]"));
  EXPECT_THAT(error({keys, keys, keys, gates.to(at::kBFloat16), gates}),
              testing::HasSubstr("needs its log_decay as float [1, 5, 2]"));
  EXPECT_THAT(error({keys, keys, keys, gates, gates, keys}),
              testing::HasSubstr("needs its state as float [1, 2, 4, 4]"));
}

}  // namespace
}  // namespace tessera
