// What `train` and `eval` compute, print and write.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::ContainsRegex;
using testing::DoubleEq;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Pointwise;

class TrainTest : public TrainerFixture {
 protected:
  // So that runs may follow each other in one folder.
  static constexpr const char* kUnsaved = "--set=checkpoint { enabled: false }";
};

TEST_F(TrainTest, WithNoArgumentsItLearnsOnTwoRanksAndPrintsNothingElse) {
  const Outcome outcome = Trainer({});
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, HasSubstr("2 ranks as FSDP 2; shared memory"));
  EXPECT_THAT(outcome.out, ContainsRegex("step 300/300  loss [0-9.]+  lr [0-9.e-]+  grad norm "
                                         "[0-9.]+  [0-9,]+ tokens/s  [0-9]+ MiB  0s left"));
  const std::vector<std::string> lines = absl::StrSplit(outcome.out, '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, Each(MatchesRegex("(Layout:|Model:|Weights:|Data:|Validation:|Saving:|Output:|"
                                       "step|Saved|Trained) [ -~]*")));
  const std::filesystem::path out = *std::filesystem::directory_iterator(folder() / "runs");
  EXPECT_THAT(Column(out, "validation_loss"), ElementsAre(testing::Lt(1.0)));
  // Other data would keep such runs from resuming.
  EXPECT_EQ(ReadText(out / "checkpoints" / *CheckpointsOf(out).begin() / "note-data.txt"),
            "2119 samples in 1 files, checksum 191a3d61");
}

TEST_F(TrainTest, CheckTriesEachOpAndCollective) {
  const Outcome outcome = Trainer({"check", "--ranks=2"});
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(
      outcome.out,
      ContainsRegex("causal attention +bfloat16 +our CPU kernels +[0-9]e-03 +[0-9]+ .FLOP/s"));
  EXPECT_THAT(outcome.out,
              ContainsRegex("reduce-scatter +float32 +shared memory +0 +[0-9.]+ GB/s"));
  EXPECT_THAT(outcome.out, ContainsRegex("All [0-9]+ checks passed"));
  EXPECT_THAT(Trainer({"check", "--out=a"}), FailsWith(2, "takes no --out"));
}

TEST_F(TrainTest, TheSettingsForAGpuChangeNoBitOnACpu) {
  ASSERT_THAT(Trainer({kTiny, kUnsaved, "--out=a"}), Succeeds());
  ASSERT_THAT(Trainer({kTiny, kUnsaved, "--out=b", "--set=deterministic: true cuda_graph: false"}),
              Succeeds());
  EXPECT_EQ(Column("a", "grad_norm"), Column("b", "grad_norm"));
}

TEST_F(TrainTest, WritesItsMetricsLogsAndAConfigThatRepeatsTheRun) {
  ASSERT_THAT(Trainer({kTiny, kUnsaved, "--out=a run",
                       "--set=validate_every_steps: 3 optimizer { learning_rate: 0.01 schedule { "
                       "warmup_steps: 2 decay: LINEAR final_learning_rate: 0.002 } }"}),
              Succeeds());
  EXPECT_THAT(Column("a run", "step"), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Column("a run", "tokens_seen"), ElementsAre(128, 256, 384, 512));
  EXPECT_THAT(Column("a run", "learning_rate"), Pointwise(DoubleEq(), {0.005, 0.01, 0.006, 0.002}));
  EXPECT_EQ(Column("a run", "cross_entropy"), Column("a run", "loss"));
  for (const nlohmann::json& line : Metrics("a run")) {
    EXPECT_EQ(line.contains("validation_loss"), line["step"] >= 3);
    EXPECT_NEAR(line["tokens_per_second"].get<double>() * line["step_seconds"].get<double>(), 128,
                1e-9);
    EXPECT_DOUBLE_EQ(line["samples_per_second"].get<double>() * 16, line["tokens_per_second"]);
    EXPECT_GT(line["grad_norm"], 0);
    EXPECT_GT(line["peak_rss_bytes"], line["parameter_bytes"]);
  }
  EXPECT_THAT(ReadText(folder() / "a run/rank-1.log"), HasSubstr("[rank 1] step 4/4"));

  const std::vector<double> losses = Column("a run", "loss");
  ASSERT_THAT(Trainer({"--config=a run/config.textproto", "--ranks=2", "--out=a run"}), Succeeds());
  EXPECT_EQ(Column("a run", "loss"), losses);
  EXPECT_EQ(Column("a run/earlier-1", "loss"), losses);
}

TEST_F(TrainTest, EvalAgreesWithTrainingOnAnyLayoutAndHasNoDropout) {
  Write("text.txt", ReadText(Runfile("configs/fsdp.textproto")));
  const std::string data =
      R"(--set=data { files: "text.txt" validation_files: "text.txt" shuffle: false
                      validate_on_training_files: true })";
  const auto samples = (std::filesystem::file_size(folder() / "text.txt") - 1) / 16;
  ASSERT_THAT(Trainer({kTiny, data, "--out=whole",
                       "--set=data { global_batch_size: " + std::to_string(samples) + " }"}),
              Succeeds());
  for (const std::string ranks : {"--ranks=2", "--ranks=6"}) {
    const Outcome outcome =
        Trainer({"eval", kTiny, data, ranks,
                 "--set=model { llama { dropout: 0.5 } } parallelism { tensor { degree: 2 } }"});
    ASSERT_THAT(outcome, Succeeds());
    EXPECT_NEAR(std::stod(outcome.out.substr(outcome.out.rfind(' '))),
                Column("whole", "loss").at(0), 2e-6);
  }
}

TEST_F(TrainTest, EveryFieldThatShouldChangeTheRunDoes) {
  const auto losses = [&](const std::string& set) {
    EXPECT_THAT(Trainer({kTiny, kUnsaved, "--ranks=2", "--out=out", "--set=" + set}), Succeeds());
    return std::pair(Column("out", "loss"), Column("out", "grad_norm"));
  };
  const auto usual = losses("");
  for (const std::string field :
       {"vocab_size: 300", "kv_heads: 1", "head_dim: 4", "ffn_dim: 8", "norm_epsilon: 0.1",
        "rope_theta: 2", "tie_embeddings: true", "attention_bias: true", "mlp_bias: true",
        "dropout: 0.5", "init_std: 0.1", "qkv_bias: true", "sliding_window: 3", "pad_token_id: 32",
        "rope_scaling { kind: LINEAR factor: 4 }"}) {
    EXPECT_NE(losses("model { llama { " + field + " } }"), usual) << field;
  }
  for (const std::string field : {"beta1: 0", "beta2: 0", "epsilon: 1", "weight_decay: 9",
                                  "max_grad_norm: 1e-9", "schedule { decay: COSINE }"}) {
    EXPECT_NE(losses("optimizer { " + field + " }"), usual) << field;
  }
  for (const std::string set : {"seed: 2", "data { shuffle: false }", "kernels: ATEN",
                                "parallelism { data { param_dtype: BFLOAT16 } }",
                                "parallelism { data { reduce_dtype: BFLOAT16 } }"}) {
    EXPECT_NE(losses(set), usual) << set;
  }
  EXPECT_EQ(losses("parallelism { fsdp { forward_prefetch: false } checked: true backend: GLOO } "
                   "data { prefetch: false }"),
            usual);
  EXPECT_THAT(ReadText(folder() / "out/rank-0.log"), HasSubstr("Gloo, checked"));
}

TEST_F(TrainTest, EvalSaysWhenHeldOutTextIsTrainedOnOrItsLossIsNoNumber) {
  Write("a.txt", std::string(50, 'a'));
  Write("b.txt", std::string(50, 'b'));
  const std::string data = "--set=data { files: '*.txt' validation_files: './b.txt' }";
  EXPECT_THAT(Trainer({"eval", kTiny, data}).out, HasSubstr("./b.txt is a training file"));
  EXPECT_THAT(Trainer({"eval", kTiny, data, "--set=model { llama { init_std: 3e38 } }"}),
              FailsWith(1, "The validation loss is"));
}

TEST_F(TrainTest, MfuIsTheModelsFlopsOverThePeak) {
  ASSERT_THAT(Trainer({"--config=" + Runfile("configs/ddp.textproto"), "--ranks=2", "--out=out",
                       "--set=steps: 1 peak_flops_per_rank: 1e11"}),
              Succeeds());
  // 6 for each token and weight outside the embedding, and the causal half of attention.
  const double flops = 6.0 * 1024 * (4 * (786'432 + 256 * 128) + 256 * 256);
  EXPECT_NEAR(Column("out", "mfu").at(0) * Column("out", "step_seconds").at(0) * 2e11 / flops, 1,
              1e-9);
}

TEST_F(TrainTest, ReportingAStepLateChangesNothing) {
  ASSERT_THAT(Trainer({kTiny, "--set=steps: 7 validate_every_steps: 3", "--out=prompt"}),
              Succeeds());
  ASSERT_THAT(
      Trainer({kTiny, "--set=steps: 7 validate_every_steps: 3 parallelism { checked: true }",
               "--out=late"}),
      Succeeds());
  for (const char* const key : {"step", "loss", "grad_norm", "learning_rate", "validation_loss"}) {
    EXPECT_EQ(Column("late", key), Column("prompt", key)) << key;
  }
}

TEST_F(TrainTest, AskingForAGpuThatIsNotThereIsSaidOnce) {
  const Outcome outcome = Trainer({"--set=device: CUDA", "--ranks=3"});
  EXPECT_THAT(outcome, FailsWith(2, "--set: device is CUDA, but rank 0 "));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1);
}

TEST_F(TrainTest, FsdpHalvesTheStateOfARankWithTwiceTheRanks) {
  for (const int ranks : {1, 2, 4}) {
    ASSERT_THAT(
        Trainer({"--set=steps: 1", kUnsaved, "--ranks=" + std::to_string(ranks), "--out=out"}),
        Succeeds());
    const double share = 4.0 * 869'504 / ranks;
    EXPECT_THAT(Column("out", "parameter_bytes"), ElementsAre(DoubleNear(share, 1000)));
    EXPECT_THAT(Column("out", "gradient_bytes"), ElementsAre(DoubleNear(share, 1000)));
    EXPECT_THAT(Column("out", "optimizer_bytes"), ElementsAre(DoubleNear(2 * share, 2000)));
  }
}

TEST_F(TrainTest, TheShippedMeshesPassVerify) {
  for (const auto& [name, ranks] : {std::pair{"pipeline", "2"},
                                    {"context", "2"},
                                    {"experts", "2"},
                                    {"module_degrees", "6"},
                                    {"whole_mesh", "8"}}) {
    const Outcome outcome = Trainer(
        {"verify", "--config=" + Runfile(absl::StrCat("configs/", name, ".textproto")),
         absl::StrCat("--ranks=", ranks),
         "--set=steps: 1 model { llama { dim: 32 ffn_dim: 20 } } data { sequence_length: 9 }"});
    EXPECT_THAT(outcome, Succeeds()) << name;
    EXPECT_THAT(outcome.out, HasSubstr("Against:    1 rank")) << name;
  }
}

TEST_F(TrainTest, TheShippedLayoutsAllGiveTheSameLosses) {
  std::vector<double> first;
  for (const auto& [name, ranks] :
       {std::pair{"ddp", "2"}, {"fsdp", "2"}, {"hsdp", "4"}, {"tp", "2"}, {"hsdp_tp", "8"}}) {
    ASSERT_THAT(Trainer({"--config=" + Runfile(absl::StrCat("configs/", name, ".textproto")),
                         absl::StrCat("--ranks=", ranks), "--out=out", kUnsaved,
                         "--set=steps: 2 parallelism { data { param_dtype: FLOAT32 } }"}),
                Succeeds());
    if (first.empty()) first = Column("out", "loss");
    EXPECT_THAT(Column("out", "loss"), Pointwise(DoubleNear(1e-5), first)) << name;
  }
}

TEST_F(TrainTest, VerifyTakesALayoutInComposersWords) {
  const std::string hybrid =
      "--set=parallelism { fsdp { sharding_strategy: HYBRID_SHARD data_parallel_replicate_degree: "
      "2 } }";
  EXPECT_THAT(Trainer({"verify", kTiny, "--ranks=4",
                       "--config=" + Runfile("configs/feed_forward_plan.textproto"), hybrid}),
              Succeeds());
}

TEST_F(TrainTest, ItSaysWhatIsGatheredTogetherAndThatOffloadSavesNothingOnACpu) {
  const auto output = [&](const std::string& fields) {
    const Outcome outcome = Trainer({kTiny, "--ranks=2", "--out=out", kUnsaved,
                                     "--set=device: CPU parallelism { fsdp { " + fields + " } }"});
    EXPECT_THAT(outcome, Succeeds());
    return outcome.out;
  };
  EXPECT_THAT(output("verbose: true"),
              testing::AllOf(HasSubstr("model.layers.0.self_attn.q_proj.weight and 8 more"),
                             testing::Not(HasSubstr("Offload:"))));
  EXPECT_THAT(output("activation_cpu_offload: true"),
              testing::AllOf(HasSubstr("saves no memory"), testing::Not(HasSubstr("Bucket"))));
}

TEST_F(TrainTest, ItSaysWhatEachRankOfAPipelineGathersOrThatThereIsNoPipeline) {
  const auto output = [&](const std::string& fields) {
    const Outcome outcome = Trainer(
        {kTiny, "--ranks=2", "--out=out", kUnsaved, "--set=parallelism { " + fields + " }"});
    EXPECT_THAT(outcome, Succeeds());
    return outcome.out;
  };
  EXPECT_THAT(output("pipeline { degree: 2 } fsdp { verbose: true }"),
              testing::ContainsRegex("On rank 1 of the pipeline:\nBucket: +model.norm.weight"));
  EXPECT_THAT(output("pipeline { schedule: GPIPE }"), HasSubstr("Pipeline:   none"));
}

TEST_F(TrainTest, RelativePathsMeanWhereBazelRunWasTyped) {
  Write("run.textproto", "steps: 1");
  const Outcome outcome = Process(Command({"--config=run.textproto", "--out=out"}), "/",
                                  {"BUILD_WORKING_DIRECTORY=" + folder().string()})
                              .Wait();
  EXPECT_THAT(outcome, Succeeds());
  EXPECT_EQ(Metrics("out").size(), 1);
}

TEST_F(TrainTest, AMistakeIsSaidOnceWithItsPlaceAndLeavesNothingBehind) {
  Write("run.textproto",
        "model { llama { dim: 96 heads: 6 } }\nparallelism { tensor { degree: 4 } }\n");
  const Outcome outcome = Trainer({"--config=run.textproto", "--ranks=4"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.err,
            "run.textproto:2: parallelism.tensor.degree is 4, but model.llama.heads (6) is not a "
            "multiple of it.\nUse a degree of 1, 2, 3 or 6.\n");
  EXPECT_THAT(Trainer({"--config=run.textproto"}), FailsWith(2, "--ranks=N"));
  EXPECT_THAT(Trainer({"--config=none.textproto"}), FailsWith(2, "Cannot read none.textproto"));
  EXPECT_THAT(Trainer({"--set=data { files: 'none.txt' }"}),
              FailsWith(2, "--set: data.files: No file matches"));
  EXPECT_THAT(Trainer({"--set=steps: -1"}), FailsWith(2, "--set: steps is -1"));
  EXPECT_THAT(Trainer({"--set=optimizer { learning_rate: nan }"}),
              FailsWith(2, "optimizer.learning_rate is nan"));
  EXPECT_THAT(Trainer({"--set=optimizer { schedule { final_learning_rate: 1 } }"}),
              FailsWith(2, "the rate is constant"));
  EXPECT_THAT(Trainer({"--out=run.textproto"}),
              FailsWith(2, "Cannot create the folder run.textproto"));
  EXPECT_THAT(Trainer({"eval", "--set=data { files: 'none.txt' }"}),
              FailsWith(2, "Set data.validation_files"));
  EXPECT_FALSE(std::filesystem::exists(folder() / "runs"));
}

}  // namespace
}  // namespace tessera
