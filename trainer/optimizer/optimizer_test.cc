#include <gmock/gmock.h>
#include <torch/torch.h>

#include "tests/support/ranks.h"
#include "trainer/optimizer/adamw.h"
#include "trainer/optimizer/muon.h"
#include "trainer/optimizer/schedule.h"
#include "trainer/optimizer/sharded_optimizer.h"
#include "trainer/optimizer/spike_detector.h"

namespace tessera {
namespace {

std::vector<HeldParameter> Held(const std::shared_ptr<Optimizer>& optimizer,
                                const std::vector<Parameter>& parameters) {
  std::vector<HeldParameter> held;
  for (const Parameter& parameter : parameters) {
    const int64_t size = parameter.tensor.numel();
    held.push_back({parameter, {{}, {0, size}, size}, optimizer});
  }
  return held;
}

TEST(AdamWTest, MatchesLibtorchWithClippingAndNoDecayOnVectors) {
  for (const auto& [dtype, tolerance] : {std::pair{at::kDouble, 1e-14}, {at::kFloat, 1e-6}}) {
    const auto leaf = [&](at::IntArrayRef shape) {
      return Distinct(shape).to(dtype).requires_grad_();
    };
    const std::vector<at::Tensor> theirs = {leaf({5, 7}), leaf({3})};
    torch::optim::AdamW decayed(
        {theirs[0]},
        torch::optim::AdamWOptions(0.01).betas({0.8, 0.9}).eps(1e-3).weight_decay(0.5));
    torch::optim::AdamW plain(
        {theirs[1]}, torch::optim::AdamWOptions(0.01).betas({0.8, 0.9}).eps(1e-3).weight_decay(0));

    // The matrix is flat here, as a shard is.
    const std::vector<Parameter> ours = {
        {"matrix", leaf({5, 7}).detach().view(-1).requires_grad_(), Sharding({5, 7})},
        {"vector", leaf({3}), Sharding({3})}};
    ShardedOptimizer optimizer(Held(std::make_shared<AdamW>(AdamWOptions{0.8, 0.9, 1e-3}), ours),
                               {.weight_decay = 0.5, .max_grad_norm = 10});
    for (int step = 1; step <= 4; ++step) {
      for (size_t i = 0; i < ours.size(); ++i) {
        theirs[i].mutable_grad() = Distinct(theirs[i].sizes(), step).to(dtype) * step;
        ours[i].tensor.mutable_grad() = theirs[i].grad().flatten().clone();
      }
      const double norm = torch::nn::utils::clip_grad_norm_(theirs, 10);
      EXPECT_EQ(norm > 10, step > 1);
      decayed.step();
      plain.step();
      optimizer.Step(0.01, at::scalar_tensor(norm, at::kDouble), at::zeros({}, at::kBool));
    }
    for (size_t i = 0; i < ours.size(); ++i) {
      EXPECT_TRUE(Near(ours[i].tensor, theirs[i].flatten(), tolerance));
      EXPECT_FALSE(ours[i].tensor.grad().defined());
    }
  }
}

TEST(AdamWTest, AFrozenParameterHasNoStateAndDoesNotDecay) {
  const Parameter frozen{"frozen", at::ones({2, 2}), Sharding({2, 2})};
  ShardedOptimizer optimizer(Held(std::make_shared<AdamW>(AdamWOptions{0.8, 0.9, 1e-3}), {frozen}),
                             {.weight_decay = 0.5});
  optimizer.Step(1, at::zeros({}, at::kDouble), at::zeros({}, at::kBool));
  EXPECT_TRUE(optimizer.StateTensors().empty());
  EXPECT_TRUE(Equal(frozen.tensor, at::ones({2, 2})));
}

// With a weight decay that is added to the gradient, as libtorch's has.
class Momentum : public Optimizer {
  std::vector<std::string> StateNames() const override { return {"momentum"}; }
  void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) override {
    for (const ParameterUpdate& p : updates) {
      p.state[0].mul_(0.9).add_(p.gradient).add_(p.weight, step.weight_decay);
      p.weight.sub_(p.state[0], step.learning_rate);
    }
  }
};

std::vector<Parameter> ThreeParameters() {
  return {{"a.matrix", Distinct({2, 3}, 1).requires_grad_(), Sharding({2, 3})},
          {"a.vector", Distinct({4}, 2).requires_grad_(), Sharding({4})},
          {"b.matrix", Distinct({3, 2}, 3).requires_grad_(), Sharding({3, 2})}};
}

TEST(ShardedOptimizerTest, AnUnfusedOptimizerIsClippedGroupedAndSkippedAsInLibtorch) {
  const std::vector<Parameter> ours = ThreeParameters();
  std::vector<at::Tensor> theirs;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (size_t i = 0; const auto& [rate, decay] : {std::pair{0.2, 0.5}, {0.1, 0.3}, {0.1, 0.5}}) {
    theirs.push_back(ours[i++].tensor.detach().clone().requires_grad_());
    groups.emplace_back(std::vector{theirs.back()},
                        std::make_unique<torch::optim::SGDOptions>(
                            torch::optim::SGDOptions(rate).momentum(0.9).weight_decay(decay)));
  }
  torch::optim::SGD expected(groups, 1);
  const at::Tensor rounded = at::zeros({2, 3}, at::kBFloat16);
  std::vector<HeldParameter> held = Held(std::make_shared<Momentum>(), ours);
  held[0].rounded = rounded;
  ShardedOptimizer optimizer(held, {.weight_decay = 0.5,
                                    .max_grad_norm = 1,
                                    .groups = {{"a.m*", std::nullopt, 2}, {"a.*", 0.3}}});
  for (int step = 1; step <= 4; ++step) {
    for (size_t i = 0; i < ours.size(); ++i) {
      theirs[i].mutable_grad() = Distinct(theirs[i].sizes(), step) * 3;
      ours[i].tensor.mutable_grad() = theirs[i].grad().clone();
    }
    const double norm = torch::nn::utils::clip_grad_norm_(theirs, 1);
    ASSERT_GT(norm, 1);
    const bool skips = step == 3;
    if (!skips) expected.step();
    optimizer.Step(0.1, at::scalar_tensor(norm, at::kDouble), at::scalar_tensor(skips, at::kBool));
  }
  for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(Near(ours[i].tensor, theirs[i], 1e-14));
  EXPECT_TRUE(Equal(rounded, ours[0].tensor.to(at::kBFloat16)));
}

TEST(ShardedOptimizerTest, AGroupWithoutAParameterIsAnError) {
  const auto check = [](const std::vector<ParameterGroup>& groups) {
    return std::string(UpdateOptions{.groups = groups}.CheckGroups(ThreeParameters()).message());
  };
  EXPECT_EQ(check({{"a.vector"}, {"a.*"}}), "");
  EXPECT_THAT(check({{"a.*"}, {"a.vector"}}), testing::HasSubstr("\"a.vector\", which matches no"));
  EXPECT_THAT(check({{"c.*"}}), testing::HasSubstr("such as a.matrix"));
}

// Rounding to the nearest value would leave a moment where it is, once a step changes it by less
// than half of bfloat16's spacing.
TEST(ShardedOptimizerTest, Bfloat16MomentsFollowChangesBelowTheirPrecision) {
  const Parameter weight{"weight", at::zeros({4096}).requires_grad_(), Sharding({4096})};
  ShardedOptimizer optimizer(
      Held(std::make_shared<AdamW>(AdamWOptions{0.9, 0.999, 1e-8}), {weight}),
      {.has_bfloat16_state = true});
  const at::Tensor mean_square = optimizer.StateTensors()[1].fill_(1);
  ASSERT_EQ(mean_square.dtype(), at::kBFloat16);
  const auto step = [&](bool skips) {
    weight.tensor.mutable_grad() = at::zeros({4096});
    optimizer.Step(1, at::zeros({}, at::kDouble), at::scalar_tensor(skips, at::kBool));
  };
  for (int i = 0; i < 100; ++i) step(false);
  EXPECT_NEAR(mean_square.to(at::kDouble).mean().item<double>(), std::pow(0.999, 100), 1e-3);
  const at::Tensor before = mean_square.clone();
  step(true);
  EXPECT_TRUE(Equal(mean_square, before));
}

TEST(MuonTest, OrthogonalizingKeepsTheSingularVectorsAndEvensOutTheValues) {
  for (const at::Tensor& x :
       {at::randn({2, 6, 15}, at::kDouble), at::randn({1, 15, 6}, at::kDouble)}) {
    auto [u, s, v] = at::linalg_svd(x, /*full_matrices=*/false);
    s = s / s.square().sum(1, /*keepdim=*/true).sqrt();
    for (int i = 0; i < 5; ++i) s = 3.4445 * s - 4.7750 * s.pow(3) + 2.0315 * s.pow(5);
    EXPECT_TRUE(Near(Orthogonalize(x, 5, Kernels::kFast), (u * s.unsqueeze(1)).bmm(v), 1e-12));
  }
  EXPECT_TRUE(Equal(Orthogonalize(at::zeros({1, 2, 3}), 5, Kernels::kFast), at::zeros({1, 2, 3})));
}

TEST(MuonTest, ASkippedStepChangesNothingEvenIfItsGradientIsNotFinite) {
  const Parameter weight{"weight", Distinct({3, 4}).requires_grad_(), Sharding({3, 4})};
  ShardedOptimizer optimizer(
      Held(std::make_shared<Muon>(MuonOptions{.dtype = at::kDouble}), {weight}),
      {.weight_decay = 0.5});
  weight.tensor.mutable_grad() = Distinct({3, 4}, 1);
  optimizer.Step(0.1, at::ones({}, at::kDouble), at::zeros({}, at::kBool));
  const auto state = [&] {
    return at::stack({weight.tensor.detach(), optimizer.StateTensors()[0]});
  };
  const at::Tensor before = state();
  EXPECT_FALSE(Equal(before[0], Distinct({3, 4})));
  weight.tensor.mutable_grad() = Distinct({3, 4}) * NAN;
  optimizer.Step(0.1, at::ones({}, at::kDouble) * NAN, at::ones({}, at::kBool));
  EXPECT_TRUE(Equal(state(), before));
}

TEST(SpikeDetectorTest, ComparesWithTheWindowBeforeOnceHalfOfItIsKnown) {
  SpikeDetector detector({.window = 6, .deviations = 2}, at::kCPU);
  const auto is_spike = [&](double loss, double norm) {
    const at::Tensor readings = Values({loss, norm});
    const bool found = detector.IsSpike(readings).item<bool>();
    detector.Add(readings);
    return found;
  };
  EXPECT_FALSE(is_spike(1, 1));
  EXPECT_FALSE(is_spike(50, 3));
  // The norms' mean is 2, and their deviation sqrt(2).
  EXPECT_FALSE(detector.IsSpike(Values({0, 4.8})).item<bool>());
  EXPECT_TRUE(is_spike(0, 4.9));
  EXPECT_FALSE(is_spike(40, 1));
  for (int i = 0; i < 6; ++i) EXPECT_FALSE(is_spike(1 + i % 2, 1));
  EXPECT_TRUE(is_spike(3, 1));
}

TEST(ScheduleTest, WarmsUpAndThenFollowsItsDecay) {
  const auto rates = [](Schedule::Decay decay) {
    const Schedule schedule{.peak = 6, .warmup = 2, .decay = decay, .end = 5, .last = 2};
    std::vector<double> values;
    for (int step = 1; step <= 5; ++step) values.push_back(schedule.RateAt(step));
    return Values(values);
  };
  EXPECT_TRUE(Near(rates(Schedule::Decay::kConstant), Values({3, 6, 6, 6, 6})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kLinear), Values({3, 6, 14.0 / 3, 10.0 / 3, 2})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kCosine), Values({3, 6, 5, 3, 2})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kSqrt),
                   Values({3, 6, 6 - 4 / std::sqrt(3), 6 - 4 * std::sqrt(2.0 / 3), 2})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kInverseSqrt),
                   Values({3, 6, std::sqrt(24), std::sqrt(18), std::sqrt(14.4)})));
  const Schedule cold{.peak = 6, .decay = Schedule::Decay::kLinear, .end = 4};
  EXPECT_EQ(cold.RateAt(1), 6);
  EXPECT_DOUBLE_EQ(cold.RateAt(2), 4.5);
  EXPECT_DOUBLE_EQ(cold.RateAt(4), 1.5);
}

}  // namespace
}  // namespace tessera
