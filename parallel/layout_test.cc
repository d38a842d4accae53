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

using Groups = std::vector<std::vector<int>>;

TEST(Layout, ExpertsLieBetweenTheirDataAndTensorGroups) {
  const Mesh mesh =
      Layout::Create({.expert_degree = 2, .moe = {.tensor = 2}}, 8)->mesh(Layout::kMoe);
  EXPECT_EQ(mesh.Groups({Layout::kTensor}), (Groups{{0, 1}, {2, 3}, {4, 5}, {6, 7}}));
  EXPECT_EQ(mesh.Groups({Layout::kExpert}), (Groups{{0, 2}, {1, 3}, {4, 6}, {5, 7}}));
  EXPECT_EQ(mesh.Groups(Layout::DataAxes()), (Groups{{0, 4}, {1, 5}, {2, 6}, {3, 7}}));
}

TEST(Layout, AModulesDegreeNeedBeNoMultipleOfTheJobs) {
  const Layout layout =
      Layout::Create({.tensor_degree = 2, .mlp = {.tensor = 3, .data = 2}}, 6).value();
  EXPECT_EQ(layout.ToString(), "FSDP 3, tensor 2, mlp 3");
  EXPECT_EQ(layout.mesh(Layout::kMlp).Groups({Layout::kTensor}), (Groups{{0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(layout.mesh(Layout::kMlp).Groups({Layout::kShard}), (Groups{{0, 3}, {1, 4}, {2, 5}}));
  EXPECT_EQ(layout.mesh(Layout::kOProj).Groups({Layout::kTensor}),
            layout.mesh().Groups({Layout::kTensor}));
}

TEST(Layout, UnderHsdpAModuleShardsByTheGreatestCommonDivisor) {
  for (const auto& [degree, shards] : {std::pair{1, 4}, {2, 4}, {3, 4}, {4, 2}, {8, 1}}) {
    const Layout layout =
        Layout::Create({.data = kHsdp, .shard_degree = 4, .tensor_degree = 2, .lm_head = {degree}},
                       24)
            .value();
    EXPECT_EQ(layout.mesh(Layout::kLmHead).Size({Layout::kShard}), shards) << degree;
  }
}

TEST(Layout, EveryMeshAgreesOnTheStageInAnyOrderOfTheAxes) {
  LayoutOptions options{.tensor_degree = 2, .pipeline_degree = 2, .expert_degree = 3, .mlp = {3}};
  EXPECT_THAT(Layout::Create(options, 12)->mesh().GroupOf(3, {Layout::kPipeline}),
              ElementsAre(3, 9));
  options.axis_order = {Layout::kShard};
  const Layout layout = Layout::Create(options, 12).value();
  EXPECT_THAT(layout.mesh().GroupOf(3, {Layout::kPipeline}), ElementsAre(1, 3));
  EXPECT_THAT(layout.mesh(Layout::kMlp).GroupOf(3, {Layout::kTensor}), ElementsAre(2, 3, 6));
  for (const Layout::Module module : Layout::kModules) {
    for (int rank = 0; rank < 12; ++rank) {
      EXPECT_EQ(layout.mesh(module).GroupOf(rank, {Layout::kPipeline}),
                layout.mesh().GroupOf(rank, {Layout::kPipeline}));
    }
  }
}

TEST(Layout, ContextRanksHoldWeightsAsDataParallelOnesDo) {
  const Layout sharded = Layout::Create({.context_degree = 2}, 6).value();
  EXPECT_EQ(sharded.mesh().Size(Layout::DataAxes()), 3);
  EXPECT_EQ(sharded.mesh().Size(sharded.ShardAxes()), 6);
  const Layout whole = Layout::Create({.data = kDdp, .context_degree = 2}, 6).value();
  EXPECT_EQ(whole.mesh().Size(whole.ReplicaAxes()), 6);
}

TEST(Layout, HsdpDefaultsToAReplicaOnEachOfAStagesHosts) {
  EXPECT_EQ(Resolve({.data = kHsdp, .pipeline_degree = 2}, 32, /*hosts=*/4),
            "pipeline 2, HSDP 2 replicas x 8 shards");
}

TEST(Layout, ErrorsOfModulesAndAxesNameTheFix) {
  EXPECT_THAT(Resolve({.pipeline_degree = 2, .mlp = {8}}, 8),
              AllOf(HasSubstr("mlp.tensor_degree is 8"), HasSubstr("4 ranks of a pipeline stage"),
                    HasSubstr("1, 2 or 4")));
  EXPECT_THAT(Resolve({.o_proj = {2, 3}}, 8),
              AllOf(HasSubstr("o_proj.data_degree is 3"), HasSubstr("leaves 4")));
  EXPECT_THAT(Resolve({.expert_degree = 4, .moe = {4}}, 8),
              HasSubstr("2 ranks that expert.degree leaves"));
  EXPECT_THAT(Resolve({.expert_degree = 0}, 8), HasSubstr("expert.degree is 0"));
  EXPECT_THAT(Resolve({.tensor_degree = 2, .pipeline_degree = 4, .context_degree = 2}, 8),
              HasSubstr("2 ranks that tensor.degree and context.degree leave"));
  EXPECT_THAT(Resolve({.axis_order = {"tensor", "tensor"}}, 8), HasSubstr("each once"));
  EXPECT_THAT(Resolve({.axis_order = {"data"}}, 8), HasSubstr("dp_shard"));
}

}  // namespace
}  // namespace tessera
