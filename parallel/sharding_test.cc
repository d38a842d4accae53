#include "parallel/sharding.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using ::testing::ElementsAre;

TEST(SplitRange, RoundsUpAndLeavesTheLastPartsShort) {
  EXPECT_THAT(SplitSizes(5, 4), ElementsAre(2, 2, 1, 0));
  EXPECT_THAT(SplitSizes(1, 4), ElementsAre(1, 0, 0, 0));
  EXPECT_THAT(SplitSizes(0, 2), ElementsAre(0, 0));
}

TEST(Box, RunsNameTheSameElementsAsSlicing) {
  const at::Tensor indices = at::arange(60).view({3, 4, 5});
  for (const Box& box :
       {Box{{3, 4, 5}, {{1, 3}, {0, 4}, {0, 5}}}, Box{{3, 4, 5}, {{0, 3}, {1, 3}, {0, 5}}},
        Box{{3, 4, 5}, {{1, 3}, {1, 4}, {2, 5}}}}) {
    at::Tensor expected = indices;
    for (int dim = 0; dim < 3; ++dim) {
      expected = expected.slice(dim, box.ranges[dim].begin, box.ranges[dim].end);
    }
    std::vector<int64_t> visited;
    box.ForEachRun({2, box.Numel() - 1}, [&](Range run) {
      for (int64_t i = run.begin; i < run.end; ++i) visited.push_back(i);
    });
    EXPECT_TRUE(Equal(at::tensor(visited), expected.flatten().slice(0, 2, -1)));
  }
}

TEST(Sharding, ALaterAxisSplitsTheEarlierOnesPart) {
  RunOnRanks(4, [](World& world) {
    const Mesh mesh = Mesh::Create({{"outer", 2}, {"inner", 2}}).value();
    const Sharding sharding({2, 5}, {{world.GroupAlong(mesh, {"outer"}), Placement::Split(-1)},
                                     {world.GroupAlong(mesh, {"inner"}), Placement::Split(1)}});
    const std::vector<Range> expected = {{0, 2}, {2, 3}, {3, 4}, {4, 5}};
    EXPECT_THAT(sharding.LocalBox().ranges, ElementsAre(Range{0, 2}, expected[world.rank()]));
    EXPECT_EQ(sharding.NumParts(), 4);

    const at::Tensor whole = Distinct({2, 5});
    EXPECT_TRUE(Equal(sharding.Whole(sharding.LocalPart(whole)), whole));
    EXPECT_THAT(ErrorOf([&] { sharding.CheckLocal(whole); }), testing::HasSubstr("but is [2, 5]"));
  });
}

TEST(Sharding, TheWholeOfPartialSumsIsTheirSum) {
  RunOnRanks(3, [](World& world) {
    const at::Tensor term = Values({world.rank() + 1.0});
    EXPECT_TRUE(
        Equal(Sharding({1}, world.Everyone(), Placement::Partial()).Whole(term), Values({6})));
    EXPECT_EQ(term.item<double>(), world.rank() + 1);
  });
}

TEST(Sharding, OnlyItsOwnersHoldAnOwnedTensor) {
  RunOnRanks(4, [](World& world) {
    const Mesh mesh = Mesh::Create({{"outer", 2}, {"inner", 2}}).value();
    const at::Tensor whole = Distinct({3, 5});
    for (const int64_t dim : {0, 1}) {
      const Sharding sharding({3, 5}, {{world.GroupAlong(mesh, {"outer"}), Placement::OwnedBy(1)},
                                       {world.GroupAlong(mesh, {"inner"}), Placement::Split(dim)}});
      EXPECT_EQ(sharding.LocalBox().Numel() > 0, world.rank() >= 2);
      EXPECT_EQ(sharding.NumParts(), 4);
      EXPECT_TRUE(Equal(sharding.Whole(sharding.LocalPart(whole)), whole));
    }
  });
}

}  // namespace
}  // namespace tessera
