#include "parallel/mesh.h"

#include <gmock/gmock.h>

#include <stdexcept>

namespace tessera {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Groups = std::vector<std::vector<int>>;

TEST(Mesh, InnermostAxisGroupsNeighbours) {
  const Mesh mesh = Mesh::Create({{"data", 4}, {"tensor", 2}}).value();
  EXPECT_EQ(mesh.Groups({"tensor"}), (Groups{{0, 1}, {2, 3}, {4, 5}, {6, 7}}));
  EXPECT_EQ(mesh.Groups({"data"}), (Groups{{0, 2, 4, 6}, {1, 3, 5, 7}}));
  EXPECT_THAT(mesh.GroupOf(5, {"tensor"}), ElementsAre(4, 5));
  EXPECT_EQ(mesh.IndexInGroup(5, {"tensor"}), 1);
  EXPECT_THAT(mesh.Coordinates(5), ElementsAre(2, 1));
  EXPECT_EQ(mesh.ToString(), "data 4 x tensor 2");
}

TEST(Mesh, AxesMayComeInAnyOrder) {
  const Mesh mesh = Mesh::Create({{"tensor", 2}, {"data", 4}}).value();
  EXPECT_EQ(mesh.Groups({"tensor"}), (Groups{{0, 4}, {1, 5}, {2, 6}, {3, 7}}));
}

TEST(Mesh, GroupsAlongSeveralAxesFollowTheOrderOfTheirNames) {
  const Mesh mesh = Mesh::Create({{"a", 2}, {"b", 2}, {"c", 3}}).value();
  EXPECT_THAT(mesh.GroupOf(10, {"a", "c"}), ElementsAre(3, 4, 5, 9, 10, 11));
  EXPECT_THAT(mesh.GroupOf(10, {"c", "a"}), ElementsAre(3, 9, 4, 10, 5, 11));
  EXPECT_EQ(mesh.IndexInGroup(10, {"a", "c"}), 4);
  EXPECT_EQ(mesh.IndexInGroup(10, {"c", "a"}), 3);
  EXPECT_EQ(mesh.Size({"a", "c"}), 6);
  EXPECT_THAT(mesh.GroupOf(10, {}), ElementsAre(10));
}

TEST(Mesh, CoversASubsetOfRanks) {
  const Mesh mesh = Mesh::Create({{"data", 2}, {"tensor", 2}}, {9, 4, 7, 12}).value();
  EXPECT_EQ(mesh.Groups({"data"}), (Groups{{9, 7}, {4, 12}}));
  EXPECT_THAT(mesh.Coordinates(7), ElementsAre(1, 0));
  EXPECT_TRUE(mesh.Contains(12));
  EXPECT_FALSE(mesh.Contains(0));
  EXPECT_THROW(mesh.GroupOf(0, {"data"}), std::invalid_argument);
}

TEST(Mesh, RefusesWhatIsNoMesh) {
  const auto error = [](std::vector<Mesh::Axis> axes, std::vector<int> ranks = {}) {
    return std::string(Mesh::Create(std::move(axes), std::move(ranks)).status().message());
  };
  EXPECT_THAT(error({{"a", 2}, {"a", 2}}), HasSubstr("two axes named \"a\""));
  EXPECT_THAT(error({{"a", 0}}), HasSubstr("size 0"));
  EXPECT_THAT(error({{"", 1}}), HasSubstr("needs a name"));
  EXPECT_THAT(error({{"a", 2}}, {1, 2, 3}), HasSubstr("3 were given"));
  EXPECT_THAT(error({{"a", 2}}, {1, 1}), HasSubstr("distinct"));
  EXPECT_THAT(error({{"a", 1 << 20}, {"b", 1 << 20}}), HasSubstr("at most"));
}

TEST(Mesh, ThrowsForAnUnknownOrRepeatedAxis) {
  const Mesh mesh = Mesh::Create({{"data", 2}}).value();
  EXPECT_THROW(mesh.Size({"tensor"}), std::invalid_argument);
  EXPECT_THROW(mesh.Size({"data", "data"}), std::invalid_argument);
}

}  // namespace
}  // namespace tessera
