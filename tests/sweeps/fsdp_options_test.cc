// Each of Composer's options has its effect.
#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tests/support/strict_nccl.h"
#include "tests/support/traffic.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Traffic(const std::string& fields, bool waits = false) {
  return Spell(RecordStep({Fsdp(fields)}), waits);
}

// The stages are the embedding, two blocks and the head, which stays gathered for its backward.
TEST(FsdpOptionsTest, StrategiesAndUnitsSetWhatIsGatheredAndReduced) {
  EXPECT_EQ(Traffic("sharding_strategy: FULL_SHARD"), "GGGGGSGSGSS");
  EXPECT_EQ(Traffic("sharding_strategy: SHARD_GRAD_OP"), "GGGGSSSS");
  EXPECT_EQ(Traffic("sharding_strategy: NO_SHARD"), "RRRR");
  EXPECT_EQ(Traffic("sharding_strategy: HYBRID_SHARD data_parallel_shard_degree: 2"),
            "GGGGGSGSGSS");
  EXPECT_EQ(Traffic("sharding_strategy: HYBRID_SHARD data_parallel_replicate_degree: 2"), "RRRR");
  EXPECT_EQ(Traffic("sharding_strategy: _HYBRID_SHARD_ZERO2"), "GGGGSSSS");
  EXPECT_EQ(Traffic("auto_wrap: false"), "GS");
  EXPECT_EQ(Traffic("auto_wrap: false wrap: 'model.layers.*'"), "GGGGGSSS");
  EXPECT_EQ(Traffic("ignored_modules: ['model.layers', 'lm_head', '*.norm']"), "GRRGRS");
}

// A stage computes after the wait for its weights.
TEST(FsdpOptionsTest, PrefetchSetsHowFarGathersRunAhead) {
  const auto expect = [](const std::string& fields, const std::string& forward,
                         const std::string& backward) {
    EXPECT_EQ(Traffic(fields, /*waits=*/true), forward + backward) << fields;
  };
  expect("", "GGwGwGww", "GSGwSGwSwS");
  expect("forward_prefetch: false", "GwGwGwGw", "GSGwSGwSwS");
  expect("forward_prefetch_limit: 2", "GGGwGwww", "GSGwSGwSwS");
  expect("backward_prefetch_limit: 2", "GGwGwGww", "GGSGwSwSwS");
  expect("backward_prefetch: BACKWARD_POST", "GGwGwGww", "GSwGSwGSwS");
  expect("backward_prefetch: NONE", "GGwGwGww", "SGwSGwSGwS");
}

TEST(FsdpOptionsTest, PrecisionModesSetWhatTravelsAndWhatIsKept) {
  const auto check = [](const std::string& fields, at::ScalarType gathered, at::ScalarType reduced,
                        int64_t gradient_width) {
    const Events events = RecordStep({Fsdp(fields)}, [&](const Job& job) {
      EXPECT_EQ(job.MeasureState().gradients * 4, job.MeasureState().parameters * gradient_width)
          << fields;
    });
    const auto dtype_of = [&](Call::Kind kind) {
      return std::ranges::find(events, kind, [](const Event& event) { return event.call.kind; })
          ->call.output.scalar_type();
    };
    EXPECT_EQ(dtype_of(Call::Kind::kAllGather), gathered) << fields;
    EXPECT_EQ(dtype_of(Call::Kind::kReduceScatter), reduced) << fields;
  };
  check("mixed_precision: FULL", at::kFloat, at::kFloat, 4);
  check("mixed_precision: DEFAULT", at::kBFloat16, at::kFloat, 4);
  check("mixed_precision: PURE", at::kBFloat16, at::kBFloat16, 4);
  check("mixed_precision: PURE keep_low_precision_grads: true", at::kBFloat16, at::kBFloat16, 2);
}

TEST(FsdpOptionsTest, OffloadKeepsAllStateOnTheHost) {
  RunOnRanks(2, kUnchecked,
             [](World& world) {
               for (const bool offload : {false, true}) {
                 Job job = TryJob(world, {Fsdp(offload ? "cpu_offload: true" : "")}).value();
                 ASSERT_TRUE(job.Backpropagate().ok());
                 job.Update();
                 for (const Shard& shard : job.State()) {
                   if (shard.name != "optimizer/step") {
                     EXPECT_EQ(shard.values.is_cpu(), offload) << shard.name;
                   }
                 }
               }
             },
             nullptr, {fake_gpu::Device()});
}

TEST(FsdpOptionsTest, OnlyTheGatherLimitMakesTheHostWait) {
  StrictNccl nccl;
  RunOnRanks(
      2, kUnchecked,
      [](World& world) {
        for (const std::string limit : {"false", "true"}) {
          Job job =
              TryJob(world, {Fsdp("mixed_precision: DEFAULT limit_all_gathers: " + limit)}).value();
          ASSERT_TRUE(job.Backpropagate().ok());
          fake_gpu::ForbidWaits(true);
          EXPECT_THAT(ErrorOf([&] { std::ignore = job.Backpropagate(); }),
                      HasSubstr(limit == "true" ? "an event" : "no error"));
          fake_gpu::ForbidWaits(false);
        }
      },
      nullptr, {fake_gpu::Device(), std::bind_front(&StrictNccl::Connect, &nccl)});
}

TEST(FsdpOptionsTest, ProcessGroupsPickTheShards) {
  RunOnRanks(
      6, kUnchecked,
      [](World& world) {
        const auto shards = [&](const std::string& fields) {
          return TryJob(world, {Fsdp(fields)})->layout().mesh().GroupOf(4, {Layout::kShard});
        };
        EXPECT_THAT(shards("process_group: 'set2'"), ElementsAre(4, 5));
        EXPECT_THAT(shards("data_parallel_shard_degree: 2"), ElementsAre(4, 5));
        EXPECT_THAT(shards("process_group: 'mod2'"), ElementsAre(0, 2, 4));
        EXPECT_THAT(shards("process_group: 'self'"), ElementsAre(4));
        EXPECT_THAT(shards("process_group: 'node'"), ElementsAre(3, 4, 5));
        EXPECT_THAT(shards("process_group: 'local_rank_across_nodes'"), ElementsAre(1, 4));
        EXPECT_THAT(shards("data_parallel_replicate_degree: 3 data_parallel_shard_degree: -1"),
                    ElementsAre(4, 5));
        EXPECT_THAT(shards("sharding_strategy: _HYBRID_SHARD_ZERO2 data_parallel_shard_degree: 3"),
                    ElementsAre(3, 4, 5));
      },
      [](int rank) { return Host{.id = absl::StrCat("host", rank / 3)}; });
}

TEST(FsdpOptionsTest, AContradictionNamesBothFields) {
  RunOnRanks(2, [](World& world) {
    for (const auto& [text, first, second] : std::vector<std::array<std::string, 3>>{
             {"data { name: DDP } fsdp { sharding_strategy: FULL_SHARD }",
              "fsdp.sharding_strategy is FULL_SHARD", "data.name is DDP"},
             {"data { shard_degree: 2 } fsdp { data_parallel_shard_degree: 1 }",
              "data_parallel_shard_degree is 1", "data.shard_degree is 2"},
             {"data { shard_degree: 2 } fsdp { process_group: 'self' }", "process_group",
              "data.shard_degree"},
             {"data { reduce_dtype: FLOAT32 } fsdp { mixed_precision: PURE }",
              "mixed_precision is PURE", "reduce_dtype is FLOAT32"},
             {"fsdp { sharding_strategy: FULL_SHARD data_parallel_replicate_degree: 2 }",
              "fsdp.data_parallel_replicate_degree is 2", "fsdp.sharding_strategy to HYBRID_SHARD"},
             {"tensor { degree: 1 tensor_parallel_degree: 2 }", "tensor_parallel_degree is 2",
              "tensor.degree is 1"},
             {"fsdp { forward_prefetch: false forward_prefetch_limit: 2 }",
              "forward_prefetch_limit is 2", "turns prefetching off"},
             {"fsdp { keep_low_precision_grads: true }", "keep_low_precision_grads",
              "mixed_precision to PURE"},
             {"data { reduce_dtype: FLOAT64 } fsdp { keep_low_precision_grads: true }",
              "keep_low_precision_grads", "not reduced in bfloat16"},
             {"fsdp { wrap: '*' }", "fsdp.wrap", "fsdp.auto_wrap"},
             {"fsdp { ignored_modules: 'head' }", "fsdp.ignored_modules", "matches none"},
             {"fsdp { ignored_modules: 'mlp' }", "none of the parameters", "mean \"*.mlp\"?"},
             {"fsdp { activation_checkpointing: true } } recompute { every: 0",
              "activation_checkpointing is true", "recompute.every is 0"},
             {"fsdp { process_group: 'set' }", "fsdp.process_group", "setK or modK"},
             {"fsdp { use_orig_params: false }", "use_orig_params", "always keep their own names"},
             {"fsdp { device_mesh: [1, 2] }", "device_mesh",
              "write data_parallel_replicate_degree"}}) {
      EXPECT_THAT(TryJob(world, {"parallelism { " + text + " }"}).status().message(),
                  AllOf(HasSubstr(first), HasSubstr(second)));
    }
  });
}

// One block, whose weight starts as the number of its rank. It notes how it is run.
class Probe final : public Model {
 public:
  explicit Probe(int rank) : weight_(register_parameter("weight", at::full({2}, rank + 1.0))) {}

  std::vector<Stage> Stages() override {
    const auto block = [this](const Tensors&, const MicroBatch&) {
      builds_graph.push_back(at::GradMode::is_enabled());
      const at::Tensor activation = weight_ + 1;
      activation_ = {activation.storage().getWeakStorageImpl()};
      return Stage::Output{{activation.sin()}};
    };
    const auto loss = [this](const Tensors& x, const MicroBatch&) {
      keeps_activation = !activation_[0].expired();
      return Stage::Output{.loss_sums = {{"sum", x[0].sum()}}};
    };
    return {{"block", {weight_}, block, /*is_block=*/true}, {"loss", {}, loss}};
  }
  std::vector<LossTerm> LossTerms() const override {
    return {{.name = "sum", .count = [](const Batch&) { return 1; }}};
  }

  std::vector<bool> builds_graph;  // In each run of the block.
  bool keeps_activation = false;
  at::Tensor initial_weight;

 private:
  at::Tensor weight_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activation_;
};

std::shared_ptr<Probe> Probed(World& world, const std::string& text) {
  auto probe = std::make_shared<Probe>(world.rank());
  const auto add = [&](Registry& registry) {
    registry.AddModel<config::Llama>([&](const auto&, const auto&) { return probe; });
  };
  Job job = TryJob(world, {text}, add).value();
  probe->initial_weight =
      CollectWhole(job.engine(), DataParallelEngine::Quantity::kWeights).at("weight");
  EXPECT_TRUE(job.Backpropagate().ok());
  return probe;
}

TEST(FsdpOptionsTest, ActivationsAreKeptRecomputedOrOffloaded) {
  const auto body = [](World& world) {
    const auto expect = [&](const std::string& fields, const std::vector<bool>& graphs, bool kept) {
      const auto probe = Probed(world, Fsdp(fields));
      EXPECT_EQ(probe->builds_graph, graphs) << fields;
      EXPECT_EQ(probe->keeps_activation, kept) << fields;
    };
    expect("", {true}, true);
    expect("activation_checkpointing: true", {false, true}, false);
    expect("activation_checkpointing: true activation_checkpointing_reentrant: false", {true, true},
           false);
    expect("activation_cpu_offload: true", {true}, false);
  };
  RunOnRanks(1, kUnchecked, body, /*host_of=*/nullptr, {fake_gpu::Device()});
}

TEST(FsdpOptionsTest, StateSyncTakesTheFirstRanksWeights) {
  RunOnRanks(2, [](World& world) {
    const auto weight = [&](const std::string& sync) {
      return Probed(world, Fsdp("sharding_strategy: NO_SHARD sync_module_states: " + sync))
          ->initial_weight[0]
          .item<float>();
    };
    EXPECT_EQ(weight("true"), 1);
    EXPECT_EQ(weight("false"), world.rank() + 1);
  });
}

TEST(RecomputeOptionsTest, OnlyTheChosenBlocksRepeatTheirCollectives) {
  const auto gathers = [](const std::string& fields) {
    return std::ranges::count(
        Spell(RecordStep(
            {"model { llama { layers: 3 } } recompute { " + fields + " }", Tensor("degree: 2")})),
        'G');
  };
  const int64_t plain = gathers("");
  EXPECT_EQ(gathers("every: 1"), plain + 6);
  EXPECT_EQ(gathers("every: 2"), plain + 4);
  EXPECT_EQ(gathers("stages: '*.1'"), plain + 2);
  EXPECT_EQ(gathers("every: 1 selective: true"), plain);
}

}  // namespace
}  // namespace tessera
