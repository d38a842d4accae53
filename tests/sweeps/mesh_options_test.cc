// What the degrees of modules, experts, pipeline and context do, beside keeping the result.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tests/support/traffic.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kExperts = "model { llama { mlp_bias: false moe { experts: 4 } } }";

// The part that the rank computes with, of those that it holds.
std::vector<int64_t> ShapeOf(const Job& job, const std::string& name) {
  for (const Shard& shard : job.engine().State()) {
    if (shard.name == name) return shard.region.box.Shape();
  }
  return {};
}

int64_t Count(const Events& events, const std::string& group, Call::Kind kind) {
  return std::ranges::count_if(events, [&](const Event& event) {
    return !event.is_wait && event.group == group && event.call.kind == kind;
  });
}

TEST(MeshOptionsTest, EachModuleIsSplitByItsOwnDegreeAndShardedOverTheRest) {
  RunOnRanks(6, [](World& world) {
    const Job job =
        TryJob(world, {Parallel("tensor { degree: 2 } o_proj { tensor_degree: 1 data_degree: 6 } "
                                "mlp { tensor_degree: 3 } lm_head { tensor_degree: 6 }")})
            .value();
    if (world.rank() > 0) return;
    std::map<std::string, std::vector<int64_t>> shapes;
    for (const Parameter& parameter : job.engine().parameters()) {
      shapes[parameter.name] = parameter.sharding.LocalShape();
    }
    EXPECT_THAT(shapes["model.layers.0.self_attn.q_proj.weight"], ElementsAre(8, 14));
    EXPECT_THAT(shapes["model.layers.0.self_attn.o_proj.weight"], ElementsAre(14, 16));
    EXPECT_THAT(shapes["model.layers.0.mlp.up_proj.weight"], ElementsAre(3, 14));
    EXPECT_THAT(shapes["lm_head.weight"], ElementsAre(44, 14));
    EXPECT_THAT(job.engine().DescribeBuckets(),
                testing::IsSupersetOf({testing::ContainsRegex("o_proj.* over 6 of 6"),
                                       testing::ContainsRegex("gate_proj.* over 2 of 2"),
                                       testing::ContainsRegex("lm_head.* over 1 of 1")}));
  });
}

TEST(MeshOptionsTest, AModuleIsEnteredAndLeftWithOneCollectiveEach) {
  const Events events =
      RecordStep({"model { llama { layers: 1 } }", Parallel("mlp { tensor_degree: 2 }")});
  Events of_mlp;
  std::ranges::copy_if(events, std::back_inserter(of_mlp),
                       [](const Event& event) { return event.group == "mlp"; });
  EXPECT_EQ(Spell(of_mlp), "GSRGS");  // R is for the bias.
}

TEST(MeshOptionsTest, ARankHoldsOnlyItsExperts) {
  RunOnRanks(4, [](World& world) {
    const Job job =
        TryJob(world, {kExperts, Parallel("expert { degree: 2 tensor_degree: 2 data_degree: 1 }")})
            .value();
    const int64_t hidden = world.rank() % 2 == 0 ? 5 : 4;
    EXPECT_THAT(ShapeOf(job, "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
                ElementsAre(world.rank() < 2 ? 0 : 14, hidden));
  });
}

TEST(MeshOptionsTest, ContextTradesTheSequenceForHeadsAroundAttentionAlone) {
  const Events events = RecordStep({Parallel("context { degree: 2 }")});
  EXPECT_EQ(Count(events, "context", Call::Kind::kAllToAll), 2 * 2 * 4);
  EXPECT_EQ(Count(events, "context", Call::Kind::kAllGather), 0);
}

TEST(MeshOptionsTest, APipelineMayReduceAndGatherOnceAStep) {
  const auto count = [](const std::string& batch, const std::string& strategy, Call::Kind kind,
                        const std::string& pipeline = "") {
    const Texts texts = {"data { global_batch_size: 8 " + batch + " }",
                         Parallel("pipeline { degree: 2 " + pipeline + " }"),
                         Fsdp("sharding_strategy: " + strategy)};
    return Count(RecordRealStep(4, texts), "dp_shard", kind);
  };
  EXPECT_EQ(count("", "FULL_SHARD", Call::Kind::kReduceScatter), 2);
  EXPECT_EQ(count("micro_batch_size: 1", "FULL_SHARD", Call::Kind::kReduceScatter), 8);
  EXPECT_EQ(
      count("micro_batch_size: 1", "FULL_SHARD", Call::Kind::kReduceScatter, "reduce_once: true"),
      2);
  EXPECT_GT(count("micro_batch_size: 1", "FULL_SHARD", Call::Kind::kAllGather), 8);
  EXPECT_EQ(count("micro_batch_size: 1", "SHARD_GRAD_OP", Call::Kind::kAllGather), 2);
}

TEST(MeshOptionsTest, StagesHaveTheWeightsOfOneRankAndMayBeCutByName) {
  World alone;
  const WholeTensors wanted =
      CollectWhole(TryJob(alone, {kExperts})->engine(), DataParallelEngine::Quantity::kWeights);
  RunOnRanks(4, [&](World& world) {
    const Job job =
        TryJob(world, {kExperts, Parallel("pipeline { degree: 2 split_before: 'lm_head' } expert { "
                                          "degree: 2 } axis_order: 'dp_shard'")})
            .value();
    EXPECT_EQ(ShapeOf(job, "model.layers.1.input_layernorm.weight").empty(), world.rank() % 2 == 1);
    EXPECT_THAT(job.runner().partition().Describe(job.training()->micro_batches()),
                HasSubstr("bubble of 50%, cut before lm_head"));
    const WholeTensors actual = CollectWhole(job.engine(), DataParallelEngine::Quantity::kWeights);
    for (const auto& [name, weight] : wanted) EXPECT_TRUE(Equal(actual.at(name), weight)) << name;
  });
}

TEST(MeshOptionsTest, TheBalancingTermCountsByItsWeightAndTheStatisticsDoNot) {
  World world;
  const WholeTensors found =
      Gradients(world, {kExperts, "model { llama { moe { balance_weight: 0.5 top_k: 1 } } }"});
  EXPECT_TRUE(
      Near(found.at("the loss"), found.at("cross_entropy") + 0.5 * found.at("expert_balance")));
  EXPECT_GT(found.at("busiest_expert_load").item<double>(), 1);
  EXPECT_LT(found.at("idle_experts").item<double>(), 0.75);
}

TEST(MeshOptionsTest, SharedExpertsAreOneWideSwiGlu) {
  World world;
  const Job job =
      TryJob(world, {kExperts, "model { llama { moe { shared_experts: 2 } } }"}).value();
  EXPECT_THAT(ShapeOf(job, "model.layers.0.block_sparse_moe.shared_experts.up_proj.weight"),
              ElementsAre(18, 14));
}

TEST(MeshOptionsTest, Fp8MaySkipOneExpertUnderAnyLayout) {
  const Texts texts = {kExperts, "fp8 { enabled: true skip_modules: '*.experts.1' }",
                       Parallel("data { param_dtype: FLOAT64 }")};
  World alone;
  const WholeTensors wanted = Gradients(alone, texts);
  RunOnRanks(2, [&](World& world) {
    Texts split = texts;
    split.push_back(Parallel("expert { degree: 2 }"));
    for (const auto& [name, actual] : Gradients(world, split)) {
      EXPECT_TRUE(Near(actual, wanted.at(name), 1e-10)) << name;
    }
  });
}

TEST(MeshOptionsTest, ADegreeThatCannotWorkIsRefusedByName) {
  RunOnRanks(6, [](World& world) {
    const auto moe = [](const std::string& fields) {
      return "model { llama { moe { " + fields + " } } }";
    };
    for (const auto& [texts, first, second] :
         std::vector<std::tuple<Texts, std::string, std::string>>{
             {{Parallel("expert { degree: 2 }")}, "expert.degree is 2", "no experts"},
             {{Parallel("expert { tensor_degree: 2 }")}, "expert.tensor_degree is 2", "no experts"},
             {{kExperts, Parallel("mlp { tensor_degree: 2 }")},
              "mlp.tensor_degree is 2",
              "expert.tensor_degree"},
             {{kTinyEvoformer, Parallel("lm_head { tensor_degree: 2 }")},
              "lm_head.tensor_degree",
              "no such module"},
             {{kTinyEvoformer, Parallel("context { degree: 2 }")},
              "context.degree is 2",
              "axial.degree"},
             {{Parallel("context { degree: 3 } tensor { degree: 2 }")},
              "context.degree is 3",
              "degree of 1 or 2"},
             {{Parallel("lm_head { tensor_degree: 2 }"),
               Tensor("layer_plan { pattern: '*.mlp' style: ROW_WISE }")},
              "lm_head.tensor_degree",
              "layer_plan splits none"},
             {{Parallel("pipeline { degree: 6 }")}, "pipeline.degree is 6", "only 4 stages"},
             {{Parallel("pipeline { degree: 2 chunks_per_rank: 2 }")},
              "chunks_per_rank is 2",
              "INTERLEAVED_1F1B"},
             {{Parallel("pipeline { degree: 2 split_before: '*layers*' }")},
              "into 3 chunks",
              "Name 1"},
             {{Parallel("pipeline { degree: 2 split_before: '*.embed_tokens' }")},
              "split_before",
              "after the first"},
             {{Parallel("axis_order: 'tensor' fsdp { process_group: 'mod2' }")},
              "axis_order",
              "process_group"},
             {{moe("experts: 4 expert_groups: 3")}, "moe.expert_groups is 3", "must divide"},
             {{moe("experts: 4 expert_groups: 2 top_k: 3")}, "moe.top_k is 3", "from 1 to 2"},
             {{"model { llama { rope_dim: 6 } }"}, "llama.rope_dim is 6", "from 0 to 4"},
             {{"model { llama { rope_scaling { kind: LONG_ROPE } } }"}, "short_factors", "2 freq"},
             {{"model { llama { rope_scaling { beta_fast: 9 } } }"}, "rope_scaling.kind", "no use"},
             {{"model { llama { layer_overrides { indices: 2 } } }"}, "indices is 2", "to 1"},
             {{"model { llama { layer_overrides { rope_dim: 0 } } }"},
              "layer_overrides",
              "no layer"},
             {{"model { llama { layer_overrides { every: 2 rope_theta: 0 } } }"},
              "In layer 1",
              "rope_theta"},
             {{"model { llama { latent_attention { kv_rank: 4 value_dim: 2 } } }"},
              "llama.kv_heads",
              "no use"},
             {{moe("top_k: 1")}, "moe.experts is 0", "no use"},
             {{kExperts, moe("top_k: 5")}, "moe.top_k is 5", "from 1 to 4"},
             {{kExperts, moe("balance_weight: nan")}, "moe.balance_weight", "0 or more"}}) {
      EXPECT_THAT(TryJob(world, texts).status().message(),
                  AllOf(HasSubstr(first), HasSubstr(second)));
    }
  });
}

}  // namespace
}  // namespace tessera
