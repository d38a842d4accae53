// Pretraining recipes as users write them: schedules, phases, averaging and validation sets.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numbers>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

class PretrainingTest : public TrainerFixture {
 protected:
  // Each file has 40 samples of 16 tokens.
  PretrainingTest() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (const auto& [file, first] : {std::pair{"a.txt", 'a'}, {"b.txt", 'A'}, {"c.txt", '0'}}) {
      std::string text(641, first);
      for (char& letter : text) letter = static_cast<char>(letter + random() % 10);
      Write(file, text);
    }
  }

  Outcome Train(const std::string& out, const std::string& config, const std::string& more = "",
                int ranks = 1) const {
    return Trainer({kTiny, "--out=" + out, absl::StrCat("--ranks=", ranks), "--set=" + config,
                    "--set=" + more});
  }

  // With no model and no data of its own.
  Outcome GoOn(const std::string& out, const std::string& config) const {
    return Trainer({"--out=" + out, "--ranks=1", "--set=" + config});
  }

  std::vector<double> From(size_t step, const std::string& out, const std::string& key) const {
    const std::vector<double> all = Column(out, key);
    return {all.begin() + static_cast<ptrdiff_t>(std::min(step - 1, all.size())), all.end()};
  }
};

TEST_F(PretrainingTest, ARunWithEveryOptionResumesBitForBit) {
  const std::string recipe = R"pb(
    model {
      llama {
        depth_init: BY_LAYER
        moe { experts: 4 }
      }
    }
    data { batch_ramp { start_size: 2 increment: 3 tokens: 300 } }
    loss { z_loss_weight: 1e-3 router_z_loss_weight: 1e-3 }
    optimizer {
      learning_rate: 0.02
      muon { momentum: 0.9 nesterov: false newton_schulz_steps: 3 scale: ORIGINAL }
      groups { pattern: "*.k_proj.*" optimizer: ADAMW }
      state_dtype: BFLOAT16
      skip_spikes { window: 4 deviations: 0 }
      schedule { warmup_tokens: 100 decay: SQRT decay_tokens: 500 end_tokens: 1000 }
    }
    parallelism { expert { degree: 2 } }
    steps: 12
  )pb";
  const Outcome whole = Train("whole", recipe, "", 2);
  ASSERT_THAT(whole, Succeeds());
  EXPECT_THAT(whole.out, HasSubstr(", a spike"));
  for (const char* steps : {"steps: 3", "steps: 7", ""}) {
    ASSERT_THAT(Train("parts", recipe, steps, 2), Succeeds());
  }
  for (const char* key : {"loss", "z_loss", "grad_norm", "learning_rate", "tokens_seen"}) {
    EXPECT_THAT(Column("whole", key), testing::SizeIs(12)) << key;
    EXPECT_EQ(Column("parts", key), Column("whole", key)) << key;
  }
  EXPECT_EQ(Column("parts", "validation_loss").back(), Column("whole", "validation_loss").back());
}

TEST_F(PretrainingTest, LengthsInStepsTokensAndSharesGiveTheSameSchedule) {
  // A step has 128 tokens.
  int number = 0;
  for (const auto& [run, lengths] : {std::pair{"steps: 8", "warmup_steps: 2 decay_steps: 4"},
                                     {"tokens: 1024", "warmup_tokens: 256 decay_tokens: 512"},
                                     {"tokens: 1000", "warmup_share: 0.25 decay_share: 0.5"}}) {
    const std::string out = absl::StrCat("run", ++number);
    ASSERT_THAT(Train(out, run,
                      absl::StrCat("optimizer { learning_rate: 0.008 schedule { ", lengths,
                                   " decay: LINEAR final_learning_rate: 0 } }")),
                Succeeds());
    EXPECT_THAT(Column(out, "learning_rate"),
                Pointwise(DoubleNear(1e-15), {4e-3, 8e-3, 8e-3, 8e-3, 6e-3, 4e-3, 2e-3, 0.0}))
        << lengths;
  }
}

TEST_F(PretrainingTest, ABatchRampsUpAndTheRateFallsWithTheInverseSquareRoot) {
  ASSERT_THAT(Train("out", "data { batch_ramp { start_size: 2 steps: 3 } } tokens: 440",
                    "optimizer { learning_rate: 0.01 schedule { decay: INVERSE_SQRT "
                    "final_learning_rate: 0.005 } } model { llama { layers: 2 } } "
                    "parallelism { pipeline { degree: 2 } }",
                    2),
              Succeeds());
  EXPECT_THAT(Column("out", "tokens_seen"), ElementsAre(32, 96, 192, 320, 448));
  std::vector<double> wanted;
  for (const double tokens : {32, 96, 192, 320, 448}) {
    wanted.push_back(std::max(0.005, 0.01 * std::sqrt(32 / tokens)));
  }
  EXPECT_THAT(Column("out", "learning_rate"), Pointwise(DoubleNear(1e-15), wanted));
}

TEST_F(PretrainingTest, HalfACosineGoesOnWhereAWholeOneStoppedAtItsMidpoint) {
  const std::string cosine =
      "optimizer { learning_rate: 0.01 schedule { warmup_steps: 2 decay: COSINE "
      "final_learning_rate: 0 end_step: 8 } } steps: 8";
  ASSERT_THAT(Train("whole", cosine), Succeeds());
  ASSERT_THAT(Train("halves", cosine, "steps: 5"), Succeeds());
  ASSERT_THAT(Train("halves", cosine,
                    "optimizer { learning_rate: 0.005 schedule { start_step: 5 warmup_steps: 0 "
                    "decay: HALF_COSINE } }"),
              Succeeds());
  EXPECT_THAT(Column("halves", "learning_rate"),
              Pointwise(DoubleNear(1e-15), Column("whole", "learning_rate")));
}

TEST_F(PretrainingTest, OneStableRunBranchesIntoDecaysThatEqualWholeRuns) {
  const std::string stable = "optimizer { learning_rate: 0.01 muon {} }";
  ASSERT_THAT(Train("trunk", stable), Succeeds());
  for (const int length : {2, 3}) {
    const std::string decay =
        absl::StrCat("steps: ", 4 + length,
                     " optimizer { schedule { decay: LINEAR decay_steps: ", length, " } }");
    const std::string whole = absl::StrCat("whole", length);
    const std::string branch = absl::StrCat("branch", length);
    ASSERT_THAT(Train(whole, stable, decay), Succeeds());
    for (int rerun = 0; rerun < 2; ++rerun) {
      ASSERT_THAT(GoOn(branch, "phase: 'decay' init { from: 'trunk' } " + decay), Succeeds());
    }
    EXPECT_EQ(Column(branch, "loss"), From(5, whole, "loss"));
    EXPECT_EQ(Column(branch, "validation_loss"), Column(whole, "validation_loss"));
  }
  EXPECT_THAT(CheckpointsOf("trunk"), ElementsAre("ep0-ba4"));
}

TEST_F(PretrainingTest, ANewMixtureMustBeAskedForAndKeepsEachSourcesPlace) {
  const std::string still = "optimizer { learning_rate: 0 } data { shuffle: false }";
  ASSERT_THAT(Train("a", still, "data { files: 'a.txt' }"), Succeeds());
  ASSERT_THAT(Train("b", still, "data { files: 'b.txt' }"), Succeeds());
  ASSERT_THAT(Train("out", still,
                    "data { sources { files: 'a.txt' weight: 1 } "
                    "sources { files: 'b.txt' weight: 1 } }"),
              Succeeds());
  const std::string only_b = "data { files: 'b.txt' } steps: 6";
  EXPECT_THAT(Train("out", still, only_b), FailsWith(2, "To make the change, name a new phase"));
  EXPECT_THAT(GoOn("out", "phase: 'b'"), FailsWith(2, "The new phase has no step to take"));

  const Outcome second = GoOn("out", "phase: 'b' data { files: 'b.txt' } steps: 5");
  ASSERT_THAT(second, Succeeds());
  EXPECT_THAT(second.out, HasSubstr("b, from step 5, when its data had been read for 0.4 epochs"));
  ASSERT_THAT(GoOn("out", "phase: 'b' " + only_b), Succeeds());
  EXPECT_EQ(From(5, "out", "loss"), From(3, "b", "loss"));
  ASSERT_THAT(GoOn("out", "phase: 'a' data { files: 'a.txt' } steps: 8"), Succeeds());
  EXPECT_EQ(From(7, "out", "loss"), From(3, "a", "loss"));
  EXPECT_TRUE(std::filesystem::exists(folder() / "out/settings/from-step-7.textproto"));
  EXPECT_THAT(GoOn("out", "phase: 'b' steps: 9"), FailsWith(2, "the run has gone on from there"));
}

TEST_F(PretrainingTest, APhaseExtendsTheContextAndChangesTheOptimizerButNotTheWeightsShapes) {
  ASSERT_THAT(Train("out", "data { files: 'a.txt' }"), Succeeds());
  EXPECT_THAT(GoOn("out", "phase: 'wide' model { llama { dim: 32 } } steps: 6"),
              FailsWith(2, "model.llama.dim"));
  const std::string longer = R"pb(
    phase: "long"
    model { llama { rope_theta: 1e6 } }
    data { sequence_length: 32 global_batch_size: 2 }
    optimizer {
      muon {}
      state_dtype: BFLOAT16
      schedule { start_step: 4 warmup_steps: 2 }
    }
    tokens: 640
  )pb";
  const Outcome outcome = GoOn("out", longer);
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, HasSubstr("had been read for 0.8 epochs"));
  EXPECT_THAT(From(4, "out", "tokens_seen"), ElementsAre(512, 576, 640));
  EXPECT_THAT(From(5, "out", "learning_rate"), ElementsAre(1.5e-4, 3e-4));
  EXPECT_THAT(Trainer({"export", "--out=out", "--to=exported"}), Succeeds());
}

TEST_F(PretrainingTest, EachValidationSetHasItsOwnLossAndBitsPerByte) {
  ASSERT_THAT(Train("plain", "data { files: 'a.txt' validation_files: 'c.txt' }"), Succeeds());
  ASSERT_THAT(Train("out",
                    "data { files: 'a.txt' validation_sets { name: 'upper' files: 'b.txt' } "
                    "validation_sets { name: 'digits' files: 'c.txt' } }",
                    "", 2),
              Succeeds());
  const double loss = Column("plain", "validation_loss").at(0);
  EXPECT_NEAR(Column("out", "digits/loss").at(0), loss, 1e-5);
  EXPECT_GT(std::abs(Column("out", "upper/loss").at(0) - loss), 1e-4);
  EXPECT_NEAR(Column("out", "digits/bits_per_byte").at(0), loss / std::numbers::ln2, 1e-5);
  EXPECT_THAT(Trainer({"eval", "--out=out"}).out, HasSubstr("digits"));
}

TEST_F(PretrainingTest, MistakesInARecipeAreNamed) {
  ASSERT_THAT(Train("small", ""), Succeeds());
  ASSERT_THAT(Train("large", "model { llama { dim: 32 } }"), Succeeds());
  EXPECT_THAT(Trainer({"export", "--out=small", "--to=x", "--average_with=large"}),
              FailsWith(2, "is of another model"));
  EXPECT_THAT(Trainer({"export", "--out=small", "--to=x", "--average_with=nowhere"}),
              FailsWith(2, "nowhere"));
  for (const auto& [config, message] : {
           std::pair{"optimizer { schedule { decay_steps: 2 } }", "has no length and no end"},
           {"optimizer { schedule { warmup_share: 5 } }", "must be at most 1"},
           {"optimizer { groups { pattern: '*' optimizer: MUON } }", "Add optimizer { muon {} }"},
           {"optimizer { muon {} groups { pattern: '*norm*' optimizer: MUON } }", "has no matrix"},
           {"loss { router_z_loss_weight: 1e-3 }", "router_z_loss_weight"},
           {"data { batch_ramp { start_size: 2 } }", "its length in steps or tokens"},
           {"data { validation_sets { name: 'a b' files: 'b.txt' } }", "a name is made of"},
           {"data { choice_sets { name: 'q' files: 'a.txt' } }", "tokenizer"},
           {"phase: 'next' init { from: 'a.txt' }", "init.from"},
       }) {
    EXPECT_THAT(Train("out", config), FailsWith(2, message)) << config;
  }
}

TEST_F(PretrainingTest, TheShippedRecipesRunOrArePlanned) {
  const auto shipped = [](const std::string& name) {
    return "--config=" + Runfile("configs/" + name + ".textproto");
  };
  EXPECT_THAT(Trainer({"verify", shipped("muon"), "--ranks=2",
                       "--set=model { llama { dim: 16 layers: 1 ffn_dim: 20 } }"}),
              Succeeds());
  for (const std::string part : {"extension", "midtraining", "long_context"}) {
    const Outcome plan = Trainer(
        {"plan", "--json", "--ranks=256", shipped("olmo3_7b"), shipped("olmo3_7b_" + part)});
    ASSERT_THAT(plan, Succeeds());
    EXPECT_EQ(nlohmann::json::parse(plan.out).at("fits"), true) << part;
  }
}

TEST_F(PretrainingTest, MuonAddsLittleToThePlanOfALargeStepAndBfloat16HalvesTheState) {
  const auto plan = [&](const std::string& optimizer) {
    const Outcome outcome = Trainer(
        {"plan", "--json", "--ranks=64", "--config=" + Runfile("configs/llama3_8b.textproto"),
         "--set=data { global_batch_size: 512 } optimizer { " + optimizer + " }"});
    EXPECT_THAT(outcome, Succeeds());
    return nlohmann::json::parse(outcome.out);
  };
  const double adamw = plan("").at("step_seconds");
  EXPECT_THAT(plan("muon {}").at("step_seconds").get<double>() / adamw,
              testing::AllOf(testing::Gt(1), testing::Le(1.03)));
  EXPECT_GT(plan("state_dtype: BFLOAT16 skip_spikes {}").at("step_seconds"), adamw);

  ASSERT_THAT(Train("full", ""), Succeeds());
  ASSERT_THAT(Train("half", "optimizer { state_dtype: BFLOAT16 }"), Succeeds());
  EXPECT_EQ(Column("full", "optimizer_bytes").at(0), 2 * Column("half", "optimizer_bytes").at(0));
}

}  // namespace
}  // namespace tessera
