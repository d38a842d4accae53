#include "autograd/differentiable.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using testing::HasSubstr;

// exp(x) and 2x.
Tensors ExpAndDouble(const at::Tensor& x) {
  const at::Tensor exp = x.detach().exp();
  return Differentiable("ExpAndDouble", {x}, {exp, x.detach() * 2}, {exp}, [](const Backward& in) {
    return Tensors{in.grads[0] * in.saved[0] + in.grads[1] * 2};
  });
}

TEST(DifferentiableTest, AnUnusedOutputHasAGradientOfZeros) {
  const at::Tensor x = Values({0, 1}).requires_grad_();
  ExpAndDouble(x)[1].sum().backward();
  EXPECT_TRUE(Equal(x.grad(), Values({2, 2})));
}

TEST(DifferentiableTest, AnOutputCanBeChangedInPlaceUnlessItWasSaved) {
  const at::Tensor x = Values({0, 1}).requires_grad_();
  ExpAndDouble(x)[1].mul_(3).sum().backward();
  EXPECT_TRUE(Equal(x.grad(), Values({6, 6})));
  EXPECT_THAT(ErrorOf([&] { ExpAndDouble(x)[0].mul_(3).sum().backward(); }),
              HasSubstr("modified by an inplace operation"));
}

TEST(DifferentiableTest, RecordsNothingWithoutGradients) {
  const at::Tensor x = Values({0}).requires_grad_();
  const at::NoGradGuard no_grad;
  EXPECT_FALSE(ExpAndDouble(x)[0].requires_grad());
}

TEST(DifferentiableTest, RefusesASecondDerivative) {
  const at::Tensor x = Values({0}).requires_grad_();
  EXPECT_THAT(ErrorOf([&] {
                torch::autograd::grad({ExpAndDouble(x)[0].sum()}, {x}, {}, true,
                                      /*create_graph=*/true);
              }),
              HasSubstr("ExpAndDouble has no second derivative"));
}

}  // namespace
}  // namespace tessera
