#include "autograd/redistribute.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <vector>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

// This rank's part of `whole`. Along the axes whose placement is `summed` it gets a share, and the
// shares differ and add up to 1.
at::Tensor Held(const at::Tensor& whole, const Sharding& sharding, Placement summed) {
  at::Tensor part = sharding.LocalPart(whole).clone();
  for (const auto& [group, placement] : sharding.axes()) {
    if (placement == summed) part *= 2.0 * (group.rank() + 1) / (group.size() * (group.size() + 1));
  }
  return part;
}

// How the gradient of a tensor with this sharding is held.
Sharding OfGradient(const Sharding& sharding) {
  std::vector<Sharding::Axis> axes = sharding.axes();
  for (auto& [group, placement] : axes) {
    if (placement == Placement::Partial()) {
      placement = Placement::Replicated();
    } else if (placement == Placement::Copied()) {
      placement = Placement::Partial();
    }
  }
  return Sharding(sharding.whole_shape(), axes);
}

TEST(RedistributeTest, KeepsTheValueAndGradientBetweenAnyTwoShardingsOfTwoAxes) {
  RunOnRanks(6, [](World& world) {
    const Mesh mesh = Mesh::Create({{"outer", 2}, {"inner", 3}}).value();
    const Group outer = world.GroupAlong(mesh, {"outer"});
    const Group inner = world.GroupAlong(mesh, {"inner"});
    const std::vector<Placement> placements = {Placement::Replicated(), Placement::Copied(),
                                               Placement::Partial(), Placement::Split(0),
                                               Placement::Split(-1)};
    std::vector<Sharding> shardings;
    for (const Placement a : placements) {
      for (const Placement b : placements) {
        shardings.push_back(Sharding({7, 2, 5}, {{outer, a}, {inner, b}}));
      }
    }
    const at::Tensor value = Distinct({7, 2, 5});
    const at::Tensor gradient = Distinct({7, 2, 5}, 1);
    for (const Sharding& from : shardings) {
      for (const Sharding& to : shardings) {
        SCOPED_TRACE(testing::Message()
                     << &from - shardings.data() << " to " << &to - shardings.data());
        const at::Tensor x = Held(value, from, Placement::Partial()).requires_grad_();
        const at::Tensor y = Redistribute(x, from, to);
        EXPECT_TRUE(Near(to.Whole(y), value));
        y.backward(Held(gradient, to, Placement::Copied()));
        EXPECT_TRUE(Near(OfGradient(from).Whole(x.grad()), gradient));
      }
    }
  });
}

TEST(RedistributeTest, RefusesShardingsThatDoNotGoTogether) {
  const at::Tensor x = Distinct({2});
  const Sharding two({2}, Group(), Placement::Split(0));
  EXPECT_THAT(ErrorOf([&] { Redistribute(x, two, Sharding({3})); }),
              testing::HasSubstr("cannot turn shape [2] into [3]"));
  EXPECT_THAT(ErrorOf([&] { Redistribute(x, two, Sharding({2})); }),
              testing::HasSubstr("the same groups"));
  EXPECT_THAT(ErrorOf([&] { Redistribute(Distinct({1}), two, two); }),
              testing::HasSubstr("should be [2]"));
}

TEST(AlignWithTest, EveryRankGetsTheWholeGradientOfTheWeight) {
  RunOnRanks(2, [](World& world) {
    const at::Tensor x = Distinct({3, 5});
    for (const Placement placement :
         {Placement::Replicated(), Placement::Split(0), Placement::Split(1)}) {
      const Sharding use({3, 5}, world.Everyone(), placement);
      const at::Tensor weight = Distinct({5}, 1).requires_grad_();
      (use.LocalPart(x) * AlignWith(weight, use)).sum().backward();
      EXPECT_TRUE(Near(weight.grad(), x.sum(0)));
    }
  });
}

}  // namespace
}  // namespace tessera
