#include <gmock/gmock.h>
#include <torch/torch.h>

#include "tests/support/ranks.h"
#include "trainer/optimizer/adamw.h"
#include "trainer/optimizer/schedule.h"
#include "trainer/optimizer/sharded_optimizer.h"

namespace tessera {
namespace {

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
    ShardedOptimizer optimizer(std::make_shared<AdamW>(AdamWOptions{0.8, 0.9, 1e-3}), ours,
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
  ShardedOptimizer optimizer(std::make_shared<AdamW>(AdamWOptions{0.8, 0.9, 1e-3}), {frozen},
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
  ShardedOptimizer optimizer(std::make_shared<Momentum>(), ours,
                             {.weight_decay = 0.5,
                              .max_grad_norm = 1,
                              .groups = {{"a.m*", std::nullopt, 2}, {"a.*", 0.3}}},
                             {rounded, {}, {}});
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

TEST(ScheduleTest, WarmsUpAndThenFollowsItsDecay) {
  const auto rates = [](Schedule::Decay decay) {
    const Schedule schedule{
        .peak = 6, .warmup_steps = 2, .decay = decay, .last_step = 5, .last = 2};
    std::vector<double> values;
    for (int step = 1; step <= 5; ++step) values.push_back(schedule.RateAt(step));
    return Values(values);
  };
  EXPECT_TRUE(Near(rates(Schedule::Decay::kConstant), Values({3, 6, 6, 6, 6})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kLinear), Values({3, 6, 14.0 / 3, 10.0 / 3, 2})));
  EXPECT_TRUE(Near(rates(Schedule::Decay::kCosine), Values({3, 6, 5, 3, 2})));
  const Schedule cold{.peak = 6, .decay = Schedule::Decay::kLinear, .last_step = 4};
  EXPECT_EQ(cold.RateAt(1), 6);
  EXPECT_DOUBLE_EQ(cold.RateAt(2), 4.5);
  EXPECT_DOUBLE_EQ(cold.RateAt(4), 1.5);
}

}  // namespace
}  // namespace tessera
