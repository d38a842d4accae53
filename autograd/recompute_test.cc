#include "autograd/recompute.h"

#include <ATen/ATen.h>

#include "autograd/random.h"
#include "tests/ranks.h"

namespace tessera {
namespace {

TEST(RecomputeTest, ItKeepsNoActivationAndRunsOnceMore) {
  const at::Tensor x = Distinct({4}).requires_grad_();
  int runs = 0;
  c10::weak_intrusive_ptr<c10::StorageImpl> inner(c10::intrusive_ptr<c10::StorageImpl>{});
  const auto function = [&](const Tensors& in) {
    ++runs;
    const at::Tensor doubled = in[0] * 2;
    inner = doubled.storage().getWeakStorageImpl();
    return Tensors{doubled.sin()};
  };
  const at::Tensor y = Recompute(function, {x}, {})[0];
  EXPECT_TRUE(inner.expired());
  y.sum().backward();
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(Equal(x.grad(), 2 * (2 * x).cos()));
}

TEST(RecomputeTest, DropoutDrawsTheSameMask) {
  const at::Tensor x = at::ones({64}, Here()).requires_grad_();
  const auto drop = [](const Tensors& in) {
    return Tensors{Dropout(in[0], 0.5, {1, "site", 3}, Sharding({64}).LocalBox())};
  };
  const at::Tensor y = Recompute(drop, {x}, {})[0];
  y.sum().backward();
  EXPECT_TRUE(Equal(x.grad(), y));
}

TEST(RecomputeTest, AWeightThatIsUsedTwiceGetsItsGradientOnce) {
  const at::Tensor weight = Values({3}).requires_grad_();
  int arrivals = 0;
  weight.register_hook([&](const at::Tensor&) { ++arrivals; });
  const auto scale = [=](const Tensors& in) { return Tensors{in[0] * weight}; };
  Recompute(scale, Recompute(scale, {Values({2})}, {weight, weight}), {weight})[0].backward();
  EXPECT_TRUE(Equal(weight.grad(), Values({12})));
  EXPECT_EQ(arrivals, 1);
}

TEST(RecomputeTest, WhatHasNoGradientPassesThrough) {
  const at::Tensor x = Values({1, 2}).requires_grad_();
  const at::Tensor unused = Values({1}).requires_grad_();
  const auto function = [](const Tensors& in) {
    return Tensors{in[1] + 1, {}, Values({7}), in[0] * in[1]};
  };
  const Tensors y = Recompute(function, {x, at::arange(2), {}}, {unused});
  EXPECT_TRUE(Equal(y[0], at::arange(1, 3)));
  EXPECT_FALSE(y[1].defined());
  (y[2] + y[3]).sum().backward();
  EXPECT_TRUE(Equal(x.grad(), Values({0, 1})));
  EXPECT_FALSE(unused.grad().defined());
}

}  // namespace
}  // namespace tessera
