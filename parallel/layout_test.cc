#include "parallel/layout.h"

#include <gmock/gmock.h>

namespace tessera {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using enum DataParallelKind;

// The layout, or the error.
std::string Resolve(const LayoutOptions& options, int world_size, int hosts = 1) {
  const absl::StatusOr<Layout> layout = Layout::Create(options, world_size, hosts);
  return layout.ok() ? layout->ToString() : std::string(layout.status().message());
}

TEST(Layout, DataParallelismTakesTheRanksThatAreLeft) {
  EXPECT_EQ(Resolve({}, 1), "one rank");
  EXPECT_EQ(Resolve({.tensor_degree = 2}, 8), "FSDP 4, tensor 2");
  EXPECT_EQ(Resolve({.shard_degree = -1, .tensor_degree = 2}, 8), "FSDP 4, tensor 2");
  EXPECT_EQ(Resolve({.data = kDdp}, 3), "DDP 3");
}

TEST(Layout, ReplicasAreOutsideShards) {
  const Mesh mesh = Layout::Create({.data = kHsdp, .num_replicas = 2}, 6)->mesh();
  EXPECT_THAT(mesh.GroupOf(4, {Layout::kShard}), ElementsAre(3, 4, 5));
  EXPECT_THAT(mesh.GroupOf(4, {Layout::kReplicate}), ElementsAre(1, 4));
}

TEST(Layout, HsdpDerivesEitherDegreeFromTheOther) {
  EXPECT_EQ(Resolve({.data = kHsdp, .shard_degree = 2}, 6), "HSDP 3 replicas x 2 shards");
  EXPECT_EQ(Resolve({.data = kHsdp, .num_replicas = 2}, 6), "HSDP 2 replicas x 3 shards");
}

TEST(Layout, HsdpDefaultsToAReplicaAHost) {
  EXPECT_EQ(Resolve({.data = kHsdp, .tensor_degree = 2}, 16, /*hosts=*/2),
            "HSDP 2 replicas x 4 shards, tensor 2");
  EXPECT_EQ(Resolve({.data = kHsdp}, 4), "FSDP 4");
  EXPECT_THAT(Resolve({.data = kHsdp}, 4, /*hosts=*/3), HasSubstr("3 hosts do not divide"));
}

TEST(Layout, ErrorsListDegreesThatWouldWork) {
  EXPECT_THAT(Resolve({.tensor_degree = 3}, 8),
              AllOf(HasSubstr("tensor.degree is 3"), HasSubstr("1, 2, 4 or 8")));
  EXPECT_THAT(Resolve({.tensor_degree = 0}, 8), HasSubstr("tensor.degree is 0"));
  EXPECT_THAT(Resolve({.data = kHsdp, .shard_degree = -2}, 6),
              AllOf(HasSubstr("data.shard_degree is -2"), HasSubstr("1, 2, 3 or 6")));
  EXPECT_THAT(Resolve({.data = kHsdp, .num_replicas = 2, .shard_degree = 2}, 8),
              HasSubstr("1 x 8, 2 x 4, 4 x 2 or 8 x 1"));
}

TEST(Layout, DegreesMustAgreeWithTheName) {
  EXPECT_THAT(Resolve({.data = kFsdp, .num_replicas = 2}, 4), HasSubstr("Set data.name to HSDP"));
  EXPECT_THAT(Resolve({.data = kDdp, .shard_degree = 2}, 4), HasSubstr("Set data.name to HSDP"));
  EXPECT_EQ(Resolve({.data = kDdp, .num_replicas = 4, .shard_degree = 1}, 4), "DDP 4");
}

}  // namespace
}  // namespace tessera
