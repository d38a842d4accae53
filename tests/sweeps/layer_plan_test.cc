// A layer plan and `enable_async` choose the collectives. That they keep the result is held by
// option_sweep.cc.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "base/files.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tests/support/traffic.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* kOneBlock =
    "model { llama { layers: 1 attention_bias: false mlp_bias: false } }";

std::string Rule(const std::string& pattern, const std::string& style) {
  return "layer_plan { pattern: '" + pattern + "' style: " + style + " } ";
}

std::string Traffic(const std::string& fields) {
  return Spell(RecordStep({kOneBlock, Tensor("degree: 2 " + fields)}));
}

TEST(LayerPlanTest, TheDefaultIsMegatronsPlan) {
  // Forward, and then backward, in which each norm's weight gets a sum.
  EXPECT_EQ(Traffic(""), "SGSGSGGSRGSRGSRG");
  EXPECT_EQ(Traffic(Rule("*.o_proj", "ROW_WISE") + Rule("*.down_proj", "ROW_WISE") +
                    Rule("*_proj", "COLUMN_WISE") + Rule("lm_head", "COLUMN_WISE") +
                    Rule("*.embed_tokens", "ROW_WISE") + Rule("*norm", "SEQUENCE_PARALLEL")),
            Traffic(""));
}

TEST(LayerPlanTest, TheShippedPlanSplitsOnlyTheFeedForwardLayers) {
  const auto check = [](const Job& job) {
    for (const Shard& shard : job.engine().State()) {
      const bool is_split = shard.region.box.Shape() != shard.region.whole_shape();
      EXPECT_EQ(is_split, shard.name.find(".mlp.") != std::string::npos) << shard.name;
    }
  };
  EXPECT_EQ(Spell(RecordStep(
                {kOneBlock, ReadFileWhole("configs/feed_forward_plan.textproto", 1 << 20).value()},
                check)),
            "RR");
}

TEST(LayerPlanTest, CollectivesFollowFromNeighbouringLayouts) {
  const auto traffic = [](const std::string& rules) {
    return Traffic("sequence_parallel: false " + rules);
  };
  const auto mlp = [&](const std::string& up, const std::string& down) {
    return traffic(Rule("*.down_proj", down) + Rule("*.mlp", up));
  };
  EXPECT_EQ(traffic(Rule("*", "REPLICATED")), "");
  EXPECT_EQ(mlp("COLUMN_WISE", "REPLICATED"), "GR");
  EXPECT_EQ(mlp("COLUMN_WISE output_layout: WHOLE", "REPLICATED"), "GGR");
  EXPECT_EQ(mlp("COLUMN_WISE input_layout: BY_SEQUENCE", "ROW_WISE"), "GRSG");
  EXPECT_EQ(mlp("COLUMN_WISE", "ROW_WISE output_layout: BY_SEQUENCE"), "SGGR");
  EXPECT_EQ(mlp("COLUMN_WISE", "SEQUENCE_PARALLEL"), "AGRAR");
  EXPECT_EQ(mlp("SEQUENCE_PARALLEL", "SEQUENCE_PARALLEL"), "GRRRG");
  EXPECT_EQ(traffic(Rule("model.norm", "SEQUENCE_PARALLEL")), "GRG");
}

TEST(LayerPlanTest, AsyncSendsPiecesInPlaceOfEachGatherAndSumBesideALinearLayer) {
  const std::string traffic = Traffic("enable_async: true");
  EXPECT_EQ(std::ranges::count(traffic, 'X'), 10 * 3);
  std::string rest = traffic;
  std::erase(rest, 'X');
  EXPECT_EQ(rest, "SGRRRG");  // Of the embedding, the loss and the norms.
}

TEST(LayerPlanTest, APlanThatCannotBeRightIsRefusedAtTheStart) {
  World world;
  for (const auto& [fields, first, second] : std::vector<std::array<std::string, 3>>{
           {Rule("*.up", "COLUMN_WISE"), "\"*.up\", which matches none", "self_attn.q_proj"},
           {Rule("*", "COLUMN_WISE"), "input_layernorm", "a norm needs all features"},
           {Rule("*norm", "REPLICATED input_layout: BY_FEATURE"), "input_layernorm",
            "WHOLE or BY_SEQUENCE"},
           {Rule("*tokens", "SEQUENCE_PARALLEL"), "model.embed_tokens", "ROW_WISE, COLUMN_WISE or"},
           {Rule("*.mlp", "COLUMN_WISE") + Rule("*.down_proj", "ROW_WISE"), "*.down_proj",
            "Put it before"},
           {"layer_plan { pattern: 'lm_head' }", "lm_head", "no style"},
           {"enable_async: true sequence_parallel: false", "enable_async",
            "sequence_parallel is false"},
           {"enable_async: true " + Rule("*", "REPLICATED"), "enable_async",
            "no linear layer is column-wise"}}) {
    EXPECT_THAT(TryJob(world, {Tensor(fields)}).status().message(),
                AllOf(StartsWith("tensor."), HasSubstr(first), HasSubstr(second)));
  }
}

}  // namespace
}  // namespace tessera
