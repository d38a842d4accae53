#include "models/layers/experts.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <map>
#include <string>

#include "models/layers/mixture_of_experts.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using Tensors = std::map<std::string, at::Tensor>;

ExpertGroups GroupsOf(World& world, int tensor) {
  return ExpertGroups::Of(
      world, Layout::Create({.expert_degree = world.size() / tensor, .moe = {tensor}}, world.size())
                 .value());
}

Tensors WholeWeights(const torch::nn::Module& module) {
  Tensors weights;
  for (const Parameter& parameter : ListParameters(module)) {
    weights[parameter.name] = parameter.sharding.Whole(parameter.tensor).clone().requires_grad_();
  }
  return weights;
}

// Every expert takes every token, and a mask picks.
at::Tensor Densely(const Tensors& weights, const at::Tensor& x, const at::Tensor& choices,
                   const at::Tensor& gates) {
  at::Tensor y = at::zeros_like(x);
  for (int64_t i = 0; i < std::ssize(weights) / 3; ++i) {
    const auto weight = [&](const char* name) { return weights.at(std::to_string(i) + name); };
    const at::Tensor hidden =
        at::silu(at::linear(x, weight(".w1.weight"))) * at::linear(x, weight(".w3.weight"));
    y = y +
        at::linear(hidden, weight(".w2.weight")) * (gates * choices.eq(i)).sum(1, /*keepdim=*/true);
  }
  return y;
}

void ExpectAsDense(const Group& ranks, Experts& experts, const at::Tensor& choices) {
  const int64_t tokens = choices.size(0);
  const at::Tensor x = Distinct({tokens, 4}).requires_grad_();
  const at::Tensor gates = Distinct(choices.sizes(), 1).requires_grad_();
  const at::Tensor gradient = Distinct({tokens, 4}, 2);
  const Tensors weights = WholeWeights(experts);
  const at::Tensor wanted = Densely(weights, x, choices, gates);
  wanted.backward(gradient);

  const auto own = [&](const at::Tensor& whole) { return ranks.LocalSlice(whole.detach(), 0); };
  const at::Tensor own_x = own(x).requires_grad_();
  const at::Tensor own_gates = own(gates).requires_grad_();
  experts.zero_grad();
  const at::Tensor y = experts.forward(own_x, own(choices), own_gates);
  y.backward(own(gradient));
  EXPECT_TRUE(Near(y, own(wanted)));
  EXPECT_TRUE(Near(own_x.grad(), own(x.grad())));
  EXPECT_TRUE(Near(own_gates.grad(), own(gates.grad())));
  for (const Parameter& parameter : ListParameters(experts)) {
    EXPECT_TRUE(
        Near(parameter.sharding.Whole(parameter.tensor.grad()), weights.at(parameter.name).grad()))
        << parameter.name;
  }
}

// With 4 ranks one has no token, and with 4 expert ranks one has no expert.
TEST(ExpertsTest, TheyComputeWhatADenseLayerWouldUnderAnyRouting) {
  for (const auto& [ranks, tensor] : {std::pair{1, 1}, {2, 1}, {2, 2}, {4, 1}, {4, 2}, {4, 4}}) {
    RunOnRanks(ranks, [tensor](World& world) {
      Experts experts(3, 4, 5, GroupsOf(world, tensor), {.init_std = 0.5});
      InitializeParameters(experts, /*seed=*/1, at::kDouble);
      ExpectAsDense(world.Everyone(), experts, std::get<1>(Distinct({5, 3}, 3).topk(2)));
      // The other ranks receive nothing, and their experts get zeros.
      for (const int only : {0, 2}) {
        ExpectAsDense(world.Everyone(), experts, at::full({4, 1}, only, at::kLong));
      }
    });
  }
}

TEST(ExpertLoadTest, ASequenceCountsAsAWholeThoughRanksSplitIt) {
  RunOnRanks(2, [](World& world) {
    const at::Tensor own = Values({0.75, 0.25}).roll(world.rank()).view({1, 1, 2});
    const Group both = world.Everyone();
    for (const auto& [tensor, context] : {std::pair{both, Group()}, {Group(), both}}) {
      const ExpertLoad load = ExpertLoad::Of(own, own.argmax(2, /*keepdim=*/true), tensor, context);
      EXPECT_EQ(load.balance.item<double>(), 1);
      EXPECT_EQ(load.busiest.item<double>(), 1);
      EXPECT_EQ(load.idle.item<double>(), 0);
    }
  });
}

TEST(ExpertLoadTest, ASkewedLoadHasAGradientTowardsAnEvenOne) {
  const at::Tensor probabilities =
      Values({0.5, 0.3, 0.1, 0.1, 0.5, 0.1, 0.3, 0.1}).view({1, 2, 4}).requires_grad_();
  const ExpertLoad load = ExpertLoad::Of(probabilities, std::get<1>(probabilities.topk(2)), {}, {});
  // The shares of the choices are 1/2, 1/4, 1/4 and 0.
  EXPECT_DOUBLE_EQ(load.balance.item<double>(), 4 * (0.5 * 0.5 + 0.25 * 0.2 + 0.25 * 0.2));
  EXPECT_EQ(load.busiest.item<double>(), 2);
  EXPECT_EQ(load.idle.item<double>(), 0.25);
  load.balance.backward();
  EXPECT_TRUE(Near(probabilities.grad()[0][1], Values({1, 0.5, 0.5, 0})));
}

TEST(MixtureOfExpertsTest, TheBalancingLossAloneTrainsTheRouterAlikeOnAnyRanks) {
  const auto gradient = [](World& world) {
    const Group tensor = world.Everyone();
    MixtureOfExperts layer({4, 5, 3, 1}, GroupsOf(world, 1), tensor, {}, {.init_std = 1});
    InitializeParameters(layer, /*seed=*/1, at::kDouble);
    const Sharding stream({2, 7, 4}, tensor, Placement::Split(1));
    layer.forward(stream.LocalPart(Distinct({2, 7, 4})), stream, stream).load.balance.backward();
    return layer.named_parameters()["gate.weight"].grad();
  };
  World alone;
  const at::Tensor wanted = gradient(alone);
  EXPECT_GT(wanted.norm().item<double>(), 0.01);
  RunOnRanks(3, [&](World& world) { EXPECT_TRUE(Near(gradient(world), wanted)); });
}

}  // namespace
}  // namespace tessera
