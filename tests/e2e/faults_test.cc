// `verify`, a user's own model, and how a job ends when that goes wrong.
#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class FaultsTest : public TrainerFixture {
 protected:
  Outcome Toy(const std::string& net, std::vector<std::string> arguments) const {
    arguments.push_back(
        absl::StrCat("--set=model { custom { [type.googleapis.com/toy.Net] { ", net,
                     " } } } data { custom { [type.googleapis.com/toy.Waves] {} } }"));
    return Process(Command(arguments, "tests/e2e/toy_trainer"), folder()).Wait();
  }
};

constexpr const char* kTensor2 = "--set=parallelism { tensor { degree: 2 } }";

TEST_F(FaultsTest, AUsersOwnModelAndSourceTrain) {
  ASSERT_THAT(Toy("width: 9",
                  {"--ranks=4", kTensor2, "--out=out", "--set=optimizer { learning_rate: 0.02 }"}),
              Succeeds());
  EXPECT_LT(Column("out", "validation_loss").at(0), Column("out", "error").at(0) / 20);
}

TEST_F(FaultsTest, AStageThatThrowsEndsTheOneThatWaitsForIt) {
  EXPECT_THAT(Toy("throw_at_step: 2",
                  {"--ranks=2", "--out=out", "--set=parallelism { pipeline { degree: 2 } }"}),
              FailsWith(1, "The toy broke"));
  EXPECT_EQ(Metrics("out").size(), 1);
}

TEST_F(FaultsTest, ASlowRankIsNamedBeforeItTimesOut) {
  const Outcome outcome =
      Toy("dawdle_at_step: 2",
          {"--ranks=3", "--out=out",
           "--set=steps: 3 parallelism { tensor { degree: 3 } timeout_seconds: 12 }"});
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("In step 2, other ranks waited"), HasSubstr(" s for rank 2.")));
  EXPECT_EQ(Column("out", "slowest_rank").at(1), 2);
  EXPECT_GT(Column("out", "slowest_rank_seconds").at(1), 1.2);
}

TEST_F(FaultsTest, VerifyNamesExactlyTheParameterWithAPlantedFault) {
  EXPECT_THAT(Toy("", {"verify", "--ranks=4", kTensor2}), Succeeds());
  const Outcome outcome = Toy("skip_copy: true", {"verify", "--ranks=4", kTensor2});
  EXPECT_THAT(outcome, FailsWith(1, "  gain\n"));
  EXPECT_THAT(outcome.err, Not(HasSubstr("weight")));
}

TEST_F(FaultsTest, VerifyChecksTheLayoutInFloat64AndThenTheRunsOwnArithmetic) {
  for (const auto& [dtype, said] : {std::pair{"FLOAT32", "in float32, with our kernels, against"},
                                    {"BFLOAT16", "in bfloat16, with our kernels, against"}}) {
    Write("run.textproto", absl::StrCat("parallelism { data { param_dtype: ", dtype, " } }"));
    const Outcome outcome =
        Trainer({"verify", "--config=run.textproto", kTiny, "--ranks=4", kTensor2});
    EXPECT_THAT(outcome, Succeeds());
    EXPECT_THAT(outcome.out,
                AllOf(HasSubstr("Against:    1 rank, in float64"), HasSubstr("agree within 1e-09"),
                      HasSubstr(said), HasSubstr("differ only by rounding")));
  }
}

TEST_F(FaultsTest, TheSeedFixesPlainTorchLayers) {
  const auto run = [&](const std::string& fields, std::vector<std::string> arguments) {
    arguments.push_back(
        absl::StrCat("--set=steps: 4 model { custom { [type.googleapis.com/toy.Plain] { ", fields,
                     " } } } data { custom { [type.googleapis.com/toy.Waves] {} } }"));
    EXPECT_THAT(Process(Command(arguments, "tests/e2e/toy_trainer"), folder()).Wait(), Succeeds());
  };
  for (const std::string out : {"a", "b"}) run("dropout: 0.5", {"--out=" + out});
  run("dropout: 0.5", {"--out=other", "--set=seed: 2"});
  EXPECT_EQ(Column("a", "loss"), Column("b", "loss"));
  EXPECT_NE(Column("a", "loss"), Column("other", "loss"));
  run("", {"verify"});
}

TEST_F(FaultsTest, VerifyComparesWithAnotherLayout) {
  const Outcome outcome =
      Trainer({"verify", kTiny, "--against=parallelism { tensor { degree: 2 } }"});
  EXPECT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, HasSubstr("Against:    2 ranks as tensor 2"));
  EXPECT_THAT(Trainer({"verify", kTiny, "--against=seed: 2"}), FailsWith(1, "lm_head.weight"));
  EXPECT_THAT(Trainer({"verify", kTiny, "--against=model { llama { layers: 2 } }"}),
              FailsWith(1, "inf  model.layers.1.mlp"));
}

TEST_F(FaultsTest, NotANumberOnOneRankStopsAllBeforeTheUpdate) {
  for (const std::string late : {"false", "true"}) {
    EXPECT_THAT(Toy("nan_from_step: 3",
                    {"--ranks=2", "--out=out", "--set=parallelism { checked: " + late + " }"}),
                FailsWith(1, "Stopped at step 3"));
    EXPECT_EQ(Metrics("out").size(), 2);
    EXPECT_THAT(CheckpointsOf("out"), testing::ElementsAre("ep1-ba2"));
  }
}

TEST_F(FaultsTest, SkippedStepsLeaveEveryBitOfTheStateBe) {
  const std::string net = "counts: true nan_from_step: 3 healed_at_step: 5";
  for (const std::string late : {"false", "true"}) {
    const Outcome outcome = Toy(
        net, {"--ranks=2", "--out=" + late,
              absl::StrCat(
                  "--set=steps: 6 optimizer { max_skipped_steps: 2 } checkpoint { every_steps: 1 } "
                  "parallelism { checked: ",
                  late, " fsdp { state_dict_type: 'full' sharded_ckpt_prefix_dir: '{batch}' } }")});
    ASSERT_THAT(outcome, Succeeds());
    EXPECT_THAT(outcome.out, HasSubstr("Skipped step 4, where the loss is nan"));
    const auto state = [&](int step) {
      return ReadText(folder() / late / "checkpoints" / absl::StrCat(step) / "state.safetensors");
    };
    EXPECT_TRUE(state(4) == state(2));
    EXPECT_FALSE(state(5) == state(4));
    EXPECT_EQ(Column(late, "skipped").size(), 2);
    EXPECT_TRUE(Metrics(late).at(2)["loss"].is_null());
    EXPECT_TRUE(Metrics(late).at(5)["grad_norm"].is_number());
  }
}

TEST_F(FaultsTest, AResumedRunRemembersItsSkipsAndMayAllowMore) {
  const auto run = [&](int most) {
    return Toy("nan_from_step: 3 healed_at_step: 5",
               {"--ranks=2", "--out=out",
                absl::StrCat(
                    "--set=steps: 6 checkpoint { every_steps: 1 } optimizer { max_skipped_steps: ",
                    most, " }")});
  };
  EXPECT_THAT(run(1), FailsWith(1, "Stopped at step 4"));
  EXPECT_THAT(run(1), FailsWith(1, "Stopped at step 4"));
  EXPECT_THAT(run(2), Succeeds());
  EXPECT_EQ(Metrics("out").size(), 6);
}

TEST_F(FaultsTest, ARankThatThrowsEndsTheJobWithItsMessage) {
  EXPECT_THAT(Toy("throw_at_step: 2", {"--ranks=2", kTensor2}),
              FailsWith(1, "Rank 1: The toy broke"));
}

}  // namespace
}  // namespace tessera
