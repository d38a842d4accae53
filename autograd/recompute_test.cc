#include "autograd/recompute.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"
#include "autograd/ops/ops.h"
#include "autograd/random.h"
#include "autograd/saved_tensors.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

class RecomputeTest : public testing::TestWithParam<RecomputeMode> {
 protected:
  RecomputeTest() { EnableSavedTensorHooks(); }

  static Tensors Recompute(const std::function<Tensors(const Tensors&)>& function,
                           const Tensors& inputs, const Tensors& parameters) {
    return tessera::Recompute(function, inputs, parameters, GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(Modes, RecomputeTest,
                         testing::Values(RecomputeMode{true, false}, RecomputeMode{true, true},
                                         RecomputeMode{false, false}, RecomputeMode{false, true}));

TEST_P(RecomputeTest, OnlyTheSelectiveModeRepeatsNoProductAndNoCollective) {
  RunOnRanks(2, [](World& world) {
    const at::Tensor x = Values({1, 2}).requires_grad_();
    const at::Tensor weight = Values({3, 4}).view({1, 2}).requires_grad_();
    double factor = 1;
    Tensors seen;
    const auto function = [&](const Tensors& in) {
      seen.push_back(ops::Linear(in[0] * factor, weight, {}, Kernels::kFast));
      seen.push_back(Reduce(in[0] * factor, world.Everyone()));
      return Tensors{seen[seen.size() - 2].sin() + seen.back().sin()};
    };
    const at::Tensor y = Recompute(function, {x}, {weight})[0];
    factor = 2;
    y.sum().backward();
    ASSERT_EQ(seen.size(), 4);
    const double growth = GetParam().selective ? 1 : 2;
    EXPECT_TRUE(Equal(seen[2], seen[0] * growth));
    EXPECT_TRUE(Equal(seen[3], seen[1] * growth));
  });
}

TEST_P(RecomputeTest, ItMayBeNested) {
  const at::Tensor weight = Distinct({3, 3}).requires_grad_();
  const auto layer = [&](const Tensors& x) {
    return Tensors{ops::Linear(x[0], weight, {}, Kernels::kFast).sin()};
  };
  layer(layer({Distinct({2, 3}, 1)}))[0].sum().backward();
  const at::Tensor wanted = std::exchange(weight.mutable_grad(), {});
  const auto both = [&](const Tensors& x) { return layer(Recompute(layer, x, {weight})); };
  Recompute(both, {Distinct({2, 3}, 1)}, {weight})[0].sum().backward();
  EXPECT_TRUE(Near(weight.grad(), wanted));
}

TEST_P(RecomputeTest, ItKeepsNoActivationAndRunsOnceMore) {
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

TEST_P(RecomputeTest, DropoutDrawsTheSameMask) {
  const at::Tensor x = at::ones({64}, Here()).requires_grad_();
  const auto drop = [](const Tensors& in) {
    return Tensors{Dropout(in[0], 0.5, {1, "site", 3}, Sharding({64}).LocalBox())};
  };
  const at::Tensor y = Recompute(drop, {x}, {})[0];
  y.sum().backward();
  EXPECT_TRUE(Equal(x.grad(), y));
}

TEST_P(RecomputeTest, AWeightThatIsUsedTwiceGetsItsGradientOnce) {
  const at::Tensor weight = Values({3}).requires_grad_();
  int arrivals = 0;
  weight.register_hook([&](const at::Tensor&) { ++arrivals; });
  const auto scale = [=](const Tensors& in) { return Tensors{in[0] * weight}; };
  Recompute(scale, Recompute(scale, {Values({2})}, {weight, weight}), {weight})[0].backward();
  EXPECT_TRUE(Equal(weight.grad(), Values({12})));
  EXPECT_EQ(arrivals, 1);
}

TEST_P(RecomputeTest, WhatHasNoGradientPassesThrough) {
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
