// LoRA, freezing, the best checkpoints and generation, on a byte-level model that needs no Python.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class FineTuningTest : public TrainerFixture {
 protected:
  static constexpr const char* kLora =
      "--set=model { pretrained: 'base' } lora { rank: 2 } data { sequence_length: 16 } "
      "optimizer { learning_rate: 1e-2 schedule { decay: CONSTANT warmup_steps: 0 } } "
      "parallelism { data { param_dtype: FLOAT32 } } steps: 4";

  void MakeBase(const std::string& name = "base", const std::string& more = "") const {
    ASSERT_THAT(Trainer({kTiny, "--set=" + more, "--ranks=1", "--out=run-of-" + name}), Succeeds());
    ASSERT_THAT(Trainer({"export", "--out=run-of-" + name, "--to=" + name}), Succeeds());
  }

  std::string Text(const fs::path& file) const {
    std::ifstream stream(folder() / file);
    return {std::istreambuf_iterator<char>(stream), {}};
  }

  std::string LastLine(const std::vector<std::string>& arguments) const {
    const Outcome outcome = Trainer(arguments);
    EXPECT_THAT(outcome, Succeeds());
    return outcome.out.substr(outcome.out.rfind('\n', outcome.out.size() - 2) + 1);
  }
};

TEST_F(FineTuningTest, ALoraRunLeavesItsBaseOutAndFindsItAgainByContent) {
  MakeBase();
  MakeBase("other", "seed: 2");
  ASSERT_THAT(Trainer({kLora, "--out=whole", "--set=steps: 6"}), Succeeds());
  ASSERT_THAT(Trainer({kLora, "--out=a"}), Succeeds());
  EXPECT_THAT(
      Text("a/checkpoints/ep0-ba4/manifest.json"),
      testing::AllOf(HasSubstr("q_proj.lora_A.weight"), testing::Not(HasSubstr("q_proj.weight"))));

  fs::rename(folder() / "base", folder() / "moved");
  const std::vector<std::string> resume = {kLora, "--out=a", "--set=steps: 5"};
  EXPECT_THAT(Trainer(resume), FailsWith(2, "Put the same weights at"));
  EXPECT_THAT(Trainer({"export", "--out=a", "--to=x"}), FailsWith(2, "Put the same weights at"));
  fs::rename(folder() / "other", folder() / "base");
  EXPECT_THAT(Trainer(resume), FailsWith(2, "The weights there are different ones."));
  fs::remove_all(folder() / "base");
  ASSERT_THAT(Trainer({kLora, "--out=a", "--set=steps: 5 model { pretrained: 'moved' }"}),
              Succeeds());
  ASSERT_THAT(Trainer({kLora, "--out=a", "--set=steps: 6"}), Succeeds());
  EXPECT_EQ(Column("a", "loss"), Column("whole", "loss"));
}

TEST_F(FineTuningTest, AnotherRunGoesOnWithTheAdaptersOrMergesThem) {
  MakeBase();
  ASSERT_THAT(Trainer({kLora, "--out=a"}), Succeeds());
  ASSERT_THAT(Trainer({"export", "--out=a", "--to=merged"}), Succeeds());
  const double wanted = Column("a", "validation_loss").at(0);
  int number = 0;
  for (const std::string start : {"init { from: 'a' }", "init { from: 'a' } lora { rank: 2 }",
                                  "model { pretrained: 'merged' }",
                                  "init { from: 'a' } lora { rank: 2 } parallelism { fsdp { "
                                  "load_monolith_rank0_only: true } }"}) {
    const std::string out = "b" + std::to_string(++number);
    ASSERT_THAT(
        Trainer({"--ranks=2", "--out=" + out, "--set=" + start,
                 "--set=data { sequence_length: 16 } steps: 1 optimizer { learning_rate: 0 } "
                 "parallelism { data { param_dtype: FLOAT32 } }"}),
        Succeeds());
    EXPECT_NEAR(Column(out, "validation_loss").at(0), wanted, 1e-5) << start;
    EXPECT_EQ(LastLine({"eval", "--out=" + out}).substr(0, 21),
              LastLine({"eval", "--out=a"}).substr(0, 21));
  }
  EXPECT_THAT(Trainer({"--set=init { from: 'a' } lora { rank: 2 alpha: 1 }"}),
              FailsWith(2, "Its adapters have lora { rank: 2 alpha: 32 }"));
}

TEST_F(FineTuningTest, AMergedExportThatWouldRoundTheUpdateAwayIsRefused) {
  MakeBase();
  ASSERT_THAT(Trainer({kLora, "--out=small", "--set=optimizer { learning_rate: 1e-7 }"}),
              Succeeds());
  EXPECT_THAT(Trainer({"export", "--out=small", "--to=x", "--dtype=bfloat16"}),
              FailsWith(2, "Use --dtype=float32, or --adapter."));
  EXPECT_FALSE(fs::exists(folder() / "x"));
  ASSERT_THAT(Trainer({kLora, "--out=large"}), Succeeds());
  EXPECT_THAT(Trainer({"export", "--out=large", "--to=x", "--dtype=bfloat16"}).out,
              HasSubstr("Rounding to bfloat16 changes the adapters' update by 0%."));
}

TEST_F(FineTuningTest, WhatAnAdapterCannotHoldIsRefused) {
  MakeBase();
  EXPECT_THAT(Trainer({"export", "--out=run-of-base", "--to=x", "--adapter"}),
              FailsWith(2, "the run has no lora"));
  ASSERT_THAT(Trainer({kLora, "--out=a",
                       "--set=optimizer { groups { pattern: '*embed*' frozen: false } }"}),
              Succeeds());
  ASSERT_THAT(Trainer({"--set=init { from: 'a' } lora { rank: 2 } steps: 1", "--out=b"}),
              Succeeds());
  for (const std::string out : {"--out=a", "--out=b"}) {
    EXPECT_THAT(Trainer({"export", out, "--to=x", "--adapter"}),
                FailsWith(2, "model.embed_tokens.weight has been trained too"));
  }
}

TEST_F(FineTuningTest, FrozenWeightsAreHeldOnceInTheComputeDtypeAndStayInTheCheckpoint) {
  MakeBase();
  const std::vector<std::string> run = {
      "--ranks=1", "--out=a",
      "--set=model { pretrained: 'base' } steps: 2 parallelism { data { param_dtype: BFLOAT16 } } "
      "optimizer { groups { pattern: 'model.*' frozen: true } }"};
  ASSERT_THAT(Trainer(run), Succeeds());
  const double head = 256.0 * 16 * sizeof(float);
  const double others = Column("run-of-base", "parameter_bytes").at(0) - head;
  EXPECT_EQ(Column("a", "parameter_bytes").at(0), head + others / 2);
  EXPECT_EQ(Column("a", "gradient_bytes").at(0), head);
  EXPECT_EQ(Column("a", "optimizer_bytes").at(0), 2 * head);
  fs::remove_all(folder() / "base");
  EXPECT_THAT(Trainer({run[0], run[1], run[2], "--set=steps: 3"}), Succeeds());
  EXPECT_THAT(Trainer({"export", "--out=a", "--to=x"}).out, HasSubstr("as the run held them"));
}

TEST_F(FineTuningTest, MistakesInLoraAndFreezingAreNamed) {
  for (const auto& [config, cause] : std::vector<std::pair<std::string, std::string>>{
           {"lora { modules: 'q_proj' }", "Did you mean \"*.q_proj\"?"},
           {"lora { rank: 0 }", "lora.rank is 0"},
           {"optimizer { groups { pattern: 'nothing' frozen: true } }",
            "\"nothing\", which matches no"},
           {"lora {} optimizer { groups { pattern: '*embed*' weight_decay: 0 } }", "no trainable"},
           {"optimizer { groups { pattern: '*' frozen: true } }", "nothing to train"},
           {"optimizer { groups { pattern: '*norm*' frozen: true weight_decay: 1 } }",
            "takes no weight"},
           {"model { pretrained: 'a' revision: 'main' }", "is no hub id"},
           {"data { validation_share: 0.1 }", "the model has no tokenizer"},
           {"loss { dpo { beta: 0 } }", "loss.dpo.beta is 0"}}) {
    EXPECT_THAT(Trainer({kTiny, "--ranks=1", "--set=" + config}), FailsWith(2, cause)) << config;
  }
}

TEST_F(FineTuningTest, TheBestCheckpointsOutliveNewerOnesAndAResume) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += "abc ";
  Write("train.txt", text);
  Write("held-out.txt", "abc cba abc bac abc cab acb abc bca");
  const std::string config =
      "--set=data { files: 'train.txt' validation_files: 'held-out.txt' } validate_every_steps: 4 "
      "optimizer { learning_rate: 2e-2 } checkpoint { keep_best: 2 keep_last: 1 }";
  ASSERT_THAT(Trainer({kTiny, config, "--out=a", "--set=steps: 16"}), Succeeds());
  ASSERT_THAT(Trainer({kTiny, config, "--out=a", "--set=steps: 80"}), Succeeds());
  const std::vector<double> losses = Column("a", "validation_loss");
  const int64_t best = 4 * (std::ranges::min_element(losses) - losses.begin() + 1);
  ASSERT_LT(best, 72);
  const std::set<std::string> names = CheckpointsOf("a");
  EXPECT_EQ(std::ranges::count_if(names, [](const auto& name) { return name.ends_with(".best"); }),
            2);
  EXPECT_LE(names.size(), 2 + 2 + 2 + 1);  // The marks, the best, the timed ones and the last.
  EXPECT_THAT(Trainer({"export", "--out=a", "--best", "--to=x"}).out,
              HasSubstr("after step " + std::to_string(best) + ","));
}

TEST_F(FineTuningTest, GenerationIsTheSameOnAnyLayoutAndSamplingFollowsTheSeed) {
  const Outcome trained = Trainer({kTiny, "--out=a", "--ranks=1",
                                   "--set=steps: 60 optimizer { learning_rate: 2e-2 } generate { "
                                   "prompts: 'two pl' max_tokens: 9 }"});
  ASSERT_THAT(trained, Succeeds());
  EXPECT_THAT(trained.out,
              testing::ContainsRegex("lr 2.0e-02  grad norm .* perplexity .* accuracy"));
  const std::string wanted = Metrics("a").back()["generations"][0]["text"];
  EXPECT_THAT(wanted, testing::AllOf(testing::StartsWith("us "), testing::SizeIs(9)));
  const auto generate = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"generate", "--out=a", "--prompt=two pl"});
    return Trainer(flags).out;
  };
  EXPECT_EQ(generate({}), wanted + "\n");
  EXPECT_EQ(
      generate({"--ranks=4", "--set=parallelism { tensor { degree: 2 } pipeline { degree: 2 } }"}),
      wanted + "\n");
  const std::string sampled = generate({"--temperature=2", "--max_tokens=40"});
  EXPECT_EQ(generate({"--temperature=2", "--max_tokens=40", "--ranks=2"}), sampled);
  EXPECT_NE(generate({"--temperature=2", "--max_tokens=40", "--set=seed: 2"}), sampled);
  EXPECT_THAT(Trainer({"generate", "--out=a", "--prompt=x", "--chat"}),
              FailsWith(2, "cannot chat"));
  EXPECT_THAT(Trainer({"generate", "--prompt=x"}), FailsWith(2, "generate needs weights"));
}

TEST_F(FineTuningTest, APlanFitsLoraOnLlama3WithSeventyBillionParametersOnEightGpus) {
  const Outcome plan = Trainer(
      {"plan", "--config=" + Runfile("configs/llama3_70b_lora.textproto"), "--ranks=8", "--json"});
  ASSERT_THAT(plan, Succeeds());
  EXPECT_THAT(plan.out, HasSubstr(R"("fits":true)"));
}

}  // namespace
}  // namespace tessera
