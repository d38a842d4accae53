// `plan` against real runs, and the files that both write.
#include <algorithm>
#include <iostream>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/decoders.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Texts = std::vector<std::string>;

// A run counts only tensors of 16 KiB or more, so those are to be nearly all.
constexpr const char* kLlama = R"(--set=
    model { llama { dim: 192 layers: 4 heads: 4 kv_heads: 2 ffn_dim: 500 vocab_size: 1001 } }
    data { sequence_length: 96 global_batch_size: 7 } steps: 2 checkpoint { enabled: false })";
constexpr const char* kEvoformer = R"(--set=
    model { evoformer { blocks: 2 msa_dim: 64 pair_dim: 64 msa_heads: 2 pair_heads: 2
                        multiplication_dim: 64 outer_product_dim: 8 } }
    data { sequence_length: 41 global_batch_size: 2 alignments { sequences: 21 } }
    steps: 2 checkpoint { enabled: false })";

class PlanTest : public TrainerFixture {
 protected:
  json Plan(Texts flags, const std::string& program = "trainer/trainer") const {
    flags.insert(flags.begin(), {"plan", "--json"});
    const Outcome outcome = Process(Command(flags, program), folder()).Wait();
    EXPECT_THAT(outcome, Succeeds());
    return json::parse(outcome.out, nullptr, /*allow_exceptions=*/false);
  }

  static std::string Shipped(const std::string& name) {
    return "--config=" + Runfile("configs/" + name + ".textproto");
  }

  json Events(const std::string& file) const {
    return json::parse(ReadText(folder() / file)).at("traceEvents");
  }

  // The name, group, ranks, bytes and dtype of each, in order.
  Texts Collectives(const std::string& file, int rank) const {
    Texts calls;
    for (const json& event : Events(file)) {
      if (event["pid"] != rank || event.value("cat", "") != "collective") continue;
      calls.push_back(event["name"].get<std::string>() + event["args"].dump());
    }
    return calls;
  }
};

struct Case {
  const char* name;
  int ranks;
  const char* parallelism;
  const char* more = "";
  const char* model = kLlama;
};

class AgainstARun : public PlanTest,
                    public testing::WithParamInterface<Case> {
};  // NOLINT(misc-multiple-inheritance)

TEST_P(AgainstARun, TheCollectivesAreTheSameAndThePeakIsWithinFivePercent) {
  const auto [name, ranks, parallelism, more, model] = GetParam();
  const Texts flags = {model,
                       absl::StrCat("--set=device: CPU parallelism { ", parallelism, " } ", more),
                       absl::StrCat("--ranks=", ranks), "--out=out", "--trace"};
  ASSERT_THAT(Trainer(flags), Succeeds());
  double peak = 0;
  for (const int rank : std::set{0, ranks - 1}) {
    Texts as_rank = flags;
    as_rank.push_back(absl::StrCat("--as_rank=", rank));
    peak = std::max<double>(peak, Plan(as_rank).at("peak_bytes_per_rank"));
    const Texts real = Collectives("out/trace.json", rank);
    EXPECT_EQ(real.empty(), ranks == 1);
    EXPECT_THAT(Collectives("out/plan-trace.json", rank), testing::ElementsAreArray(real))
        << "rank " << rank;
  }
  const double ratio = peak / Column("out", "peak_tensor_bytes").back();
  std::cout << name << ": the planned peak is " << ratio << " of the real one.\n";
  EXPECT_NEAR(ratio, 1, 0.05);
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, AgainstARun,
    testing::Values(
        Case{"OneRank", 1, ""}, Case{"Ddp", 2, "data { name: DDP param_dtype: BFLOAT16 }"},
        Case{"Fsdp", 3, "", "data { micro_batch_size: 1 }"},
        Case{"HsdpTensor", 8, "data { name: HSDP num_replicas: 2 } tensor { degree: 2 }"},
        Case{"Tensor", 2,
             "data { param_dtype: BFLOAT16 } tensor { degree: 2 sequence_parallel: false }",
             "recompute { every: 2 }"},
        Case{"AsyncTensor", 2, "tensor { degree: 2 enable_async: true }",
             "recompute { every: 1 selective: true }"},
        Case{"ContextAndChunkedLoss", 2, "context { degree: 2 }",
             "model { llama { vocab_size: 9000 layers: 1 dropout: 0.1 } } data { "
             "global_batch_size: 16 }"},
        Case{"Pipeline", 4, "pipeline { degree: 2 }",
             "model { llama { tie_embeddings: true } } data { micro_batch_size: 1 }"},
        Case{"Interleaved", 4, "pipeline { degree: 2 schedule: INTERLEAVED_1F1B }",
             "data { micro_batch_size: 1 }"},
        Case{"ZeroBubble", 4, "pipeline { degree: 2 schedule: ZERO_BUBBLE }",
             "data { micro_batch_size: 1 }"},
        Case{"Ring", 3, "context { degree: 3 method: RING }"},
        Case{"ModuleDegrees", 2, "mlp { tensor_degree: 2 } lm_head { tensor_degree: 2 }"},
        Case{"Axial", 2, "axial { degree: 2 }", "", kEvoformer}),
    [](const auto& test) { return test.param.name; });

TEST_F(PlanTest, TheShippedModelsHaveTheirPublishedSizesAndFit) {
  const json small = Plan({Shipped("llama3_8b"), "--ranks=8"});
  EXPECT_EQ(small.at("parameters"), 8'030'261'248);
  EXPECT_EQ(small.at("memory").at("weights"), 8'030'261'248 * 4 / 8);
  EXPECT_EQ(small.at("memory").at("optimizer"), 8'030'261'248 * 8 / 8);
  EXPECT_EQ(small.at("fits"), true);
  EXPECT_EQ(Plan({Shipped("llama3_8b"), "--ranks=1"}).at("fits"), false);

  const json large = Plan({Shipped("llama3_405b"), "--ranks=16384"});
  EXPECT_EQ(large.at("parameters"), 405'853'388'800);
  EXPECT_EQ(large.at("fits"), true);
  EXPECT_EQ(large.at("axes").at("tensor").at("crosses_hosts"), false);
  EXPECT_EQ(large.at("axes").at("dp_shard").at("crosses_hosts"), true);
  EXPECT_GT(large.at("bubble"), 7.0 / (7 + 8 * 8))
      << "That is the bubble if chunks are alike and transfers free.";

  EXPECT_EQ(Plan({Shipped("llama3_70b"), "--ranks=512"}).at("parameters"), 70'553'706'496);
  const json experts =
      Plan({Shipped("mixtral_8x7b"), "--ranks=64", "--set=parallelism { expert { degree: 8 } }"});
  EXPECT_EQ(experts.at("parameters"), 46'702'792'704);
  EXPECT_THAT(experts.at("assumptions").dump(), HasSubstr("the busiest rank has 61% more tokens"));
  EXPECT_EQ(Plan({Shipped("alphafold2"), "--ranks=256", "--hardware=a100"}).at("fits"), true);
}

TEST_F(PlanTest, TheShippedFamiliesHaveTheirPublishedSizesAndFit) {
  for (const auto& [name, ranks, parameters] : {std::tuple{"qwen3_8b", "8", 8'190'735'360},
                                                {"qwen3_30b_a3b", "32", 30'532'122'624},
                                                {"qwen3_next_80b_a3b", "64", 79'674'391'296},
                                                {"olmo3_7b", "512", 7'298'011'136},
                                                {"deepseek_v3", "1024", 671'026'404'352}}) {
    const json plan = Plan({Shipped(name), absl::StrCat("--ranks=", ranks)});
    EXPECT_EQ(plan.at("parameters"), parameters) << name;
    EXPECT_EQ(plan.at("fits"), true) << name;
  }
}

TEST_F(PlanTest, EveryFamilyIsPlannedOnGpusAndCpus) {
  for (const auto& [name, fields, has_experts, has_mlp] : kDecoderVariants) {
    for (const char* hardware : {"--hardware=h100", "--hardware=cpu"}) {
      const json plan =
          Plan({hardware, "--ranks=4", absl::StrCat("--set=model { llama { ", fields, " } }"),
                "--set=data { pack: true } parallelism { tensor { degree: 2 } data { param_dtype: "
                "BFLOAT16 } }"});
      EXPECT_GT(plan.at("step_seconds"), 0) << name;
    }
  }
}

TEST_F(PlanTest, EveryKindOfOptionPlaysOnGpusAndCpusWithNoDataFiles) {
  for (const char* hardware : {"--hardware=h100", "--hardware=cpu"}) {
    const auto plan = [&](const std::string& text, const char* model = kLlama) {
      return Plan(
          {model, hardware, "--ranks=4", "--set=data { files: 'none/*' }", "--set=" + text});
    };
    const json plain = plan("");
    for (const char* text :
         {"kernels: ATEN", "parallelism { data { param_dtype: FLOAT64 } }",
          "fp8 { enabled: true } parallelism { fsdp { te_shard_fp8_weight: true } }",
          "data { pack: true } model { llama { sliding_window: 9 pad_token_id: 0 attention_bias: "
          "true } }",
          "model { llama { moe { experts: 4 shared_experts: 1 } } } parallelism { expert { degree: "
          "2 } }",
          "recompute { every: 1 } parallelism { fsdp { activation_checkpointing_reentrant: false } "
          "}"}) {
      EXPECT_NE(plan(text).at("step_seconds"), plain.at("step_seconds")) << text;
    }
    EXPECT_GT(
        plan("kernels: ATEN parallelism { tensor { degree: 2 } }", kEvoformer).at("step_seconds"),
        0);
  }
}

TEST_F(PlanTest, ASearchRanksWhatFitsAndItsConfigGivesItsPrediction) {
  Write("small.textproto", "memory_bytes: 30e6 reserved_bytes: 0 devices_per_host: 2");
  Texts flags = {kLlama, "--ranks=4", "--hardware=cpu", "--hardware=small.textproto", "--search"};
  const json search = Plan(flags);
  double slowest = 0;
  for (const json& found : search.at("found")) {
    EXPECT_LE(found.at("peak_bytes_per_rank"), 30e6);
    EXPECT_GE(found.at("step_seconds"), std::exchange(slowest, found.at("step_seconds")));
  }
  EXPECT_THAT(search.at("dropped").dump(),
              AllOf(HasSubstr("does not fit"), HasSubstr("would cross hosts"),
                    HasSubstr("a Llama has no grid")));
  const json& best = search.at("found").at(0);
  flags.back() = "--set=" + best.at("config").get<std::string>();
  const json again = Plan(flags);
  EXPECT_EQ(again.at("peak_bytes_per_rank"), best.at("peak_bytes_per_rank"));
  EXPECT_NEAR(again.at("step_seconds"), best.at("step_seconds"), 1e-6);
  EXPECT_THAT(Trainer({kLlama, "--ranks=4", flags.back()}), Succeeds());
  EXPECT_THAT(Trainer({"plan", "--search", Shipped("llama3_8b")}), FailsWith(1, "found no layout"));
}

TEST_F(PlanTest, APlanSaysWhatItsTimeGoesToAndWhatTheRunCosts) {
  const json plan = Plan({Shipped("llama3_8b"), "--ranks=8"});
  EXPECT_EQ(plan.at("precision"), "bfloat16");
  EXPECT_EQ(plan.at("bottleneck"), "matmuls");
  const double step = plan.at("step_seconds");
  double parts = 0;
  for (const double seconds : plan.at("seconds_in")) parts += seconds;
  EXPECT_NEAR(parts, step, 0.02 * step);
  EXPECT_NEAR(plan.at("rank_hours"), 10'000 * step * 8 / 3600, 1e-6);
  EXPECT_EQ(plan.at("checkpoint_bytes"), 12 * plan.at("parameters").get<int64_t>() + 8);
  double before = step;
  for (const char* faster : {"--hardware=h200", "--hardware=b200"}) {
    const double own = Plan({Shipped("llama3_8b"), "--ranks=8", faster}).at("step_seconds");
    EXPECT_LT(own, std::exchange(before, own)) << faster;
  }
}

TEST_F(PlanTest, OffloadMovesMemoryToTheHostAndItsCopiesOverlap) {
  const auto plan = [&](const std::string& fields) {
    return Plan({Shipped("llama3_8b"), "--ranks=8",
                 "--set=recompute { every: 1 } parallelism { fsdp { " + fields + " } }"});
  };
  const json usual = plan("");
  const json state = plan("cpu_offload: true");
  EXPECT_EQ(state.at("memory").at("optimizer"), 0);
  EXPECT_GE(state.at("host_bytes_per_rank"), 12 * usual.at("parameters").get<int64_t>() / 8);
  EXPECT_GT(state.at("step_seconds"), usual.at("step_seconds"));
  const json activations = plan("activation_cpu_offload: true");
  EXPECT_LT(activations.at("peak_bytes_per_rank"), usual.at("peak_bytes_per_rank"));
  // Without overlap, each block's input would take 1.5 ms each way.
  EXPECT_LT(activations.at("step_seconds").get<double>() - usual.at("step_seconds").get<double>(),
            0.2 * 2 * 32 * 2 * 1.5e-3);
}

TEST_F(PlanTest, AZeroBubblePipelineIdlesHalfAsMuchAndKeepsOnlyShardsOfItsGradients) {
  const auto plan = [&](const std::string& fields) {
    return Plan({Shipped("llama3_70b"), "--ranks=128",
                 "--set=data { global_batch_size: 32 } parallelism { context { degree: 1 } tensor "
                 "{ degree: 8 } "
                 "fsdp { sharding_strategy: SHARD_GRAD_OP } pipeline { degree: 4 " +
                     fields + " } }"});
  };
  const json usual = plan("");
  const json zero = plan("schedule: ZERO_BUBBLE");
  EXPECT_LT(zero.at("bubble"), usual.at("bubble").get<double>() / 2);
  const double whole = plan("reduce_once: true").at("memory").at("gradients");
  for (const json* sharded : {&usual, &zero})
    EXPECT_LT(sharded->at("memory").at("gradients"), whole / 2);
}

TEST_F(PlanTest, ARingTakesADegreeThatDoesNotDivideTheHeads) {
  const Texts flags = {"plan", Shipped("llama3_8b"), "--ranks=24",
                       "--set=parallelism { context { degree: 24 } }"};
  EXPECT_THAT(Trainer(flags), FailsWith(2, "method: RING"));
  const json plan = Plan({flags[1], flags[2], flags[3],
                          "--set=parallelism { context { method: RING all_to_all_degree: 8 } }"});
  EXPECT_EQ(plan.at("traffic").at("ring").at("hosts"), 3);
  EXPECT_EQ(plan.at("traffic").at("all-to-all").at("hosts"), 1);
}

TEST_F(PlanTest, ACalibrationIsAHardwareFile) {
  const Outcome outcome = Trainer({"plan", "--calibrate"});
  ASSERT_THAT(outcome, Succeeds());
  Write("here.textproto", outcome.out);
  EXPECT_THAT(Plan({"--hardware=here.textproto"}).at("hardware").dump(),
              HasSubstr("CPU, calibrated"));
  EXPECT_THAT(Trainer({"plan", "--hardware=here.textproto", "--ranks=4"}),
              FailsWith(2, "no between_hosts"));
}

TEST_F(PlanTest, MistakesNameTheFix) {
  Write("bad.textproto", "\nmemory_byte: 1");
  Write("gpu.textproto", "kind: GPU");
  Write("slow.textproto", "inside_host { bytes_per_second: nan }");
  for (const auto& [flags, text] : std::vector<std::pair<Texts, std::string>>{
           {{"--hardware=bad.textproto"}, "bad.textproto:2: "},
           {{"--hardware=h100", "--hardware=slow.textproto"},
            "inside_host.bytes_per_second is nan"},
           {{"--hardware=v100"}, "takes a100, h100, h200, b200, cpu or a file"},
           {{"--expert_spread=-1"}, "must be a number from 0 to 100"},
           {{"--hardware=h100", "--set=device: CPU"}, "The config is for CPUs"},
           {{"--search", "--set=parallelism { fsdp { sharding_strategy: NO_SHARD } }"},
            "Leave it out"},
           {{"--as_rank=2"}, "the ranks are 0 to 1"},
           {{"--ranks=3", "--set=parallelism { tensor { degree: 2 } }"},
            "parallelism.tensor.degree"},
           {{"--search", "--set=model { llama { heads: 3 } }"}, "model.llama.heads is 3"},
           {{"--hardware=cpu", "--hardware=gpu.textproto",
             "--set=parallelism { fsdp { cpu_offload: true } }"},
            "has no to_host"}}) {
    Texts arguments = flags;
    arguments.emplace_back("plan");
    EXPECT_THAT(Trainer(arguments), FailsWith(2, text));
  }
  EXPECT_THAT(Trainer({kTiny, "--trace=5"}), FailsWith(2, "the last step is 4"));
  EXPECT_FALSE(std::filesystem::exists(folder() / "runs"));
}

TEST_F(PlanTest, AModelOfAnotherBinaryPlaysToo) {
  const json plan = Plan({R"(--set=model { custom { [type.googleapis.com/toy.Net] { width: 8 } } }
                             data { custom { [type.googleapis.com/toy.Waves] { samples: 9 } } })"},
                         "tests/e2e/toy_trainer");
  EXPECT_EQ(plan.at("parameters"), 3 + 3 * 8 + 8);
}

TEST_F(PlanTest, NamesStayTextInTheReports) {
  const std::string name = "<img src=x>&";
  const auto is_safe =
      AllOf(HasSubstr("&lt;img src=x&gt;&amp;"), Not(HasSubstr("<img")), Not(HasSubstr("<script")),
            HasSubstr("The mesh"), HasSubstr("<title>forward 0.0"), HasSubstr("<title>weights"));
  Write("named.textproto", "name: '" + name + "'");
  Write(name + ".txt", std::string(100, 'a'));
  ASSERT_THAT(Trainer({"plan", "--hardware=a100", "--hardware=named.textproto", "--out=out"}),
              Succeeds());
  EXPECT_THAT(ReadText(folder() / "out/plan.html"), is_safe);
  ASSERT_THAT(Trainer({kTiny, "--set=data { files: '" + name + ".txt' }", "--out=out"}),
              Succeeds());
  EXPECT_THAT(ReadText(folder() / "out/report.html"),
              AllOf(is_safe, HasSubstr("at step 4</title>"), HasSubstr("tokens_per_second")));
}

TEST_F(PlanTest, ATraceHasTheChosenStepsOfAllRanksWithAWaitForEachCollective) {
  ASSERT_THAT(Trainer({kTiny, "--ranks=3", "--out=out", "--trace=1,3-4"}), Succeeds());
  std::map<int, Texts> steps;
  std::map<std::string, int> counts;
  for (const json& event : Events("out/trace.json")) {
    if (event["ph"] != "X") continue;
    const std::string name = event["name"];
    if (name.starts_with("step ")) steps[event["pid"]].push_back(name);
    ++counts[event["cat"]];
    ++counts[name];
    EXPECT_GE(event["ts"], 0);
  }
  EXPECT_THAT(steps,
              AllOf(testing::SizeIs(3),
                    testing::Each(testing::Pair(testing::_, Texts{"step 1", "step 3", "step 4"}))));
  EXPECT_EQ(counts["wait"], counts["collective"]);
  EXPECT_EQ(counts["reduce-scatter"], 3 * 3 * 3);
  EXPECT_EQ(counts["model.layers.0"], 3 * 3 * 2);
}

}  // namespace
}  // namespace tessera
