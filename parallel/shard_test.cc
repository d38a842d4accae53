#include "parallel/shard.h"

#include <gtest/gtest.h>

namespace tessera {
namespace {

TEST(RegionTest, WithinAgreesWithCountingOneByOne) {
  const Region region{{{3, 4, 5}, {{1, 3}, {1, 3}, {2, 5}}}, {2, 11}};
  std::vector<int64_t> indices;
  region.box.ForEachRun(region.elements, [&](Range run) {
    for (int64_t index = run.begin; index < run.end; ++index) indices.push_back(index);
  });
  const auto element_at = [&](int64_t index) {
    return 2 + (std::ranges::lower_bound(indices, index) - indices.begin());
  };
  for (int64_t begin = 0; begin <= 60; ++begin) {
    for (int64_t end = begin; end <= 60; ++end) {
      EXPECT_EQ(region.Within({begin, end}).elements, (Range{element_at(begin), element_at(end)}));
    }
  }
  EXPECT_EQ(Region::Whole({}).Within({0, 1}).size(), 1);
  EXPECT_EQ(Region::Whole({2, 0}).Within({0, 0}).size(), 0);
}

TEST(RegionTest, TileWantsEachElementExactlyOnce) {
  const Box left{{2, 4}, {{0, 2}, {0, 2}}};
  const Box middle{{2, 4}, {{0, 2}, {1, 3}}};
  const Box right{{2, 4}, {{0, 2}, {2, 4}}};
  const Box outside{{2, 4}, {{0, 2}, {3, 5}}};
  EXPECT_TRUE(Tile({{right, {0, 4}}, {left, {1, 4}}, {left, {2, 2}}, {left, {0, 1}}}, {2, 4}));
  EXPECT_FALSE(Tile({{right, {0, 4}}, {left, {1, 4}}}, {2, 4}));
  EXPECT_FALSE(Tile({{right, {0, 4}}, {left, {0, 2}}, {left, {0, 2}}}, {2, 4}));
  EXPECT_FALSE(Tile({{middle, {0, 4}}, {left, {0, 4}}}, {2, 4}));
  EXPECT_FALSE(Tile({{outside, {0, 4}}, {left, {0, 4}}}, {2, 4}));
  EXPECT_FALSE(Tile({Region::Whole({4, 2})}, {2, 4}));
  EXPECT_TRUE(Tile({}, {0}));
}

}  // namespace
}  // namespace tessera
