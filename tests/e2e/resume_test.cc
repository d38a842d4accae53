// Stopping a run and going on with it.
#include <chrono>
#include <csignal>
#include <numeric>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

class ResumeTest : public TrainerFixture {
 protected:
  // 10 samples, so that an epoch is 5 steps.
  ResumeTest() {
    Write("a.txt", ReadText(Runfile("configs/fsdp.textproto")).substr(0, 161));
    Write("run.textproto", R"(
        model { llama { dim: 12 layers: 1 heads: 2 kv_heads: 1 ffn_dim: 5 vocab_size: 131 dropout: 0.3 mlp_bias: true } }
        data { files: "a.txt" validation_files: "a.txt" validate_on_training_files: true
               sequence_length: 16 global_batch_size: 2 }
        optimizer { learning_rate: 0.01 schedule { warmup_steps: 10 } }
        steps: 12)");
  }

  static std::vector<std::string> Flags(const std::string& out, int ranks, const std::string& set) {
    return {"--config=run.textproto", "--out=" + out, absl::StrCat("--ranks=", ranks),
            "--set=" + set};
  }
  Outcome Run(const std::string& out, int ranks, const std::string& set = "") const {
    return Trainer(Flags(out, ranks, set));
  }

  void ExpectSameRun(const std::string& out, const std::string& reference,
                     double tolerance = 0) const {
    for (const char* const key :
         {"step", "loss", "grad_norm", "learning_rate", "tokens_seen", "epoch"}) {
      EXPECT_THAT(Column(out, key), Pointwise(DoubleNear(tolerance), Column(reference, key)))
          << key;
    }
  }

  // It has the checksum of every file of tensors.
  nlohmann::json TensorFilesOf(const fs::path& checkpoint) const {
    nlohmann::json files =
        nlohmann::json::parse(ReadText(folder() / checkpoint / "manifest.json"))["files"];
    files.erase("note-config.textproto");
    return files;
  }

  void WaitForAStepAfter(size_t steps, const Process& process) const {
    while (!process.HasEnded() &&
           std::cmp_less_equal(std::ranges::count(ReadText(folder() / "out/metrics.jsonl"), '\n'),
                               steps)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
};

TEST_F(ResumeTest, OnTheSameLayoutItIsBitEqualToAnUnbrokenRun) {
  for (const auto& [ranks, layout] :
       {std::pair{2, "data { name: DDP }"},
        {4, "data { param_dtype: BFLOAT16 } tensor { degree: 2 }"},
        {6,
         "pipeline { degree: 3 } expert { degree: 2 } } model { llama { mlp_bias: false moe { "
         "experts: 3 } }"},
        {3, "checked: true fsdp { state_dict_type: 'full' load_monolith_rank0_only: true }"}}) {
    const std::string set = absl::StrCat("parallelism { ", layout, " } ");
    const std::string whole = absl::StrCat("whole", ranks);
    const std::string broken = absl::StrCat("broken", ranks);
    ASSERT_THAT(Run(whole, ranks, set), Succeeds());
    ASSERT_THAT(Run(broken, ranks, set + "steps: 5"), Succeeds());  // Where an epoch ends.
    ASSERT_THAT(Run(broken, ranks, set + "steps: 9 checkpoint { every_steps: 7 }"), Succeeds());
    fs::remove_all(folder() / broken / "checkpoints/ep1-ba9");
    std::ofstream(folder() / broken / "metrics.jsonl", std::ios::app) << R"({"step":10,"lo)";
    const Outcome outcome = Run(broken, ranks, set);
    ASSERT_THAT(outcome, Succeeds());
    EXPECT_THAT(outcome.out,
                HasSubstr("resumed from " + broken + "/checkpoints/ep1-ba7, after step 7"));
    ExpectSameRun(broken, whole);
    EXPECT_EQ(TensorFilesOf(broken + "/checkpoints/ep2-ba12"),
              TensorFilesOf(whole + "/checkpoints/ep2-ba12"));
  }
}

TEST_F(ResumeTest, OnOtherLayoutsItIsEqualToRounding) {
  for (const auto& [dtype, tolerance] :
       {std::pair<std::string, double>{"FLOAT64", 1e-11}, {"FLOAT32", 1e-5}}) {
    ASSERT_THAT(Run("whole" + dtype, 1, "parallelism { data { param_dtype: " + dtype + " } }"),
                Succeeds());
    int steps = 0;
    for (const auto& [ranks, layout] :
         {std::pair{4, "} tensor { degree: 2 }"},
          {4, "}"},
          {3, "name: DDP } fsdp { state_dict_type: 'full' }"},
          {2, "} tensor { degree: 2 } fsdp { load_monolith_rank0_only: true }"},
          {4, "name: HSDP num_replicas: 2 } backend: GLOO"},
          {1, "}"}}) {
      ASSERT_THAT(Run(dtype, ranks,
                      absl::StrCat("steps: ", steps += 2, " parallelism { data { param_dtype: ",
                                   dtype, " ", layout, " }")),
                  Succeeds());
    }
    ExpectSameRun(dtype, "whole" + dtype, tolerance);
  }
}

TEST_F(ResumeTest, ANewBatchSizeAndRateGoOnFromTheSameSample) {
  // At a rate of 0 and with no dropout, a loss tells only of its samples.
  const std::string still = "model { llama { dropout: 0 } } optimizer { learning_rate: 0 } ";
  ASSERT_THAT(Run("single", 1, still + "data { global_batch_size: 1 } epochs: 1.2"), Succeeds());
  ASSERT_THAT(Run("out", 2, still + "data { global_batch_size: 4 } steps: 2"), Succeeds());
  ASSERT_THAT(Run("out", 1, still + "data { global_batch_size: 1 } epochs: 1.2"), Succeeds());
  const std::vector<double> single = Column("single", "loss");
  const std::vector<double> losses = Column("out", "loss");
  EXPECT_THAT(std::vector(losses.begin() + 2, losses.end()),
              Pointwise(DoubleNear(1e-6), std::vector(single.begin() + 8, single.end())));
  EXPECT_THAT(Column("out", "tokens_seen"), ElementsAre(64, 128, 144, 160, 176, 192));
  ASSERT_THAT(Run("out", 1, "model { llama { dropout: 0 } } steps: 7"), Succeeds());
  EXPECT_DOUBLE_EQ(Column("out", "learning_rate").back(), 0.007);
}

TEST_F(ResumeTest, AnyOtherChangeIsListedAndChangesNothing) {
  ASSERT_THAT(Run("out", 1, "steps: 3"), Succeeds());
  const std::string config = ReadText(folder() / "out/config.textproto");
  EXPECT_THAT(Run("out", 2,
                  "seed: 2 model { llama { layers: 2 head_dim: 4 } } optimizer { beta1: 0.5 } data "
                  "{ shuffle: false }"),
              FailsWith(2,
                        "\n  data.shuffle was true, and is now false\n  model.llama.head_dim was "
                        "unset, and is now 4\n  model.llama.layers was 1, and is now 2\n  "
                        "optimizer.beta1 was 0.9, and is now 0.5\n  seed was 1, and is now 2\n"));
  EXPECT_THAT(Run("out", 1, "steps: 2"),
              FailsWith(2, "steps is 2, but the run has taken 3 already"));
  fs::rename(folder() / "a.txt", folder() / "moved.txt");
  Write("a.txt", std::string(161, 'a'));
  EXPECT_THAT(Run("out", 1), FailsWith(2, "data.files or data.sources had 10 samples"));
  EXPECT_EQ(ReadText(folder() / "out/config.textproto"), config);
  EXPECT_THAT(Run("out", 1, "steps: 3 data { files: 'moved.txt' }").out,
              HasSubstr("has taken all its steps"));
  EXPECT_THAT(Column("out", "step"), ElementsAre(1, 2, 3));
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba3"));
}

TEST_F(ResumeTest, ASignalOrTheClockSavesAndExitsAsResumable) {
  const std::string endless = "steps: 100000000 checkpoint { every_steps: 3 keep_last: 1 } ";
  for (const auto& [signal, late] :
       {std::pair{SIGTERM, "false"}, {SIGUSR1, "true"}, {SIGTERM, "true"}}) {
    const size_t before = Metrics("out").size();
    Process process(
        Command(Flags("out", 2, absl::StrCat(endless, "parallelism { checked: ", late, " }"))),
        folder());
    WaitForAStepAfter(before, process);
    kill(process.pid(), signal);
    const Outcome outcome = process.Wait();
    EXPECT_THAT(outcome, FailsWith(75, absl::StrCat("Stopped by a signal after step ",
                                                    Metrics("out").size(), " of")));
    EXPECT_THAT(CheckpointsOf("out"),
                ElementsAre(testing::EndsWith(absl::StrCat("-ba", Metrics("out").size()))));
  }
  const size_t steps = Metrics("out").size() + 1;
  EXPECT_THAT(Run("out", 2, endless + "max_seconds: 0.001"),
              FailsWith(75, absl::StrCat("at max_seconds after step ", steps)));
  ASSERT_THAT(Run("out", 2, absl::StrCat("max_seconds: 0.001 steps: ", steps + 1)), Succeeds());
  ASSERT_THAT(Run("whole", 2, absl::StrCat("steps: ", steps + 1)), Succeeds());
  ExpectSameRun("out", "whole");
}

TEST_F(ResumeTest, TwoRunsCannotShareAFolderButEvalMayLookIn) {
  const std::string endless = "steps: 100000000 checkpoint { keep_every_steps: 1000 }";
  ASSERT_THAT(Run("out", 1, "steps: 1"), Succeeds());
  Process first(Command(Flags("out", 1, endless)), folder());
  WaitForAStepAfter(1, first);
  EXPECT_THAT(Run("out", 2, endless), FailsWith(2, "Another run is using out/checkpoints"));
  EXPECT_THAT(Trainer({"eval", "--out=out"}), Succeeds());
  kill(first.pid(), SIGTERM);
  EXPECT_EQ(first.Wait().status, 75);
  std::vector<double> steps(Metrics("out").size());
  std::iota(steps.begin(), steps.end(), 1);
  EXPECT_EQ(Column("out", "step"), steps);
}

TEST_F(ResumeTest, ItSaysWhatItPassesOverAndStopsIfAllAreDamaged) {
  const std::string set =
      "checkpoint { every_steps: 2 keep_last: 2 keep_every_steps: 5 } parallelism { fsdp { "
      "sharded_ckpt_prefix_dir: 's{batch}' } }";
  ASSERT_THAT(Run("out", 2, set), Succeeds());
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("s10", "s12", "s5"));
  const std::vector<double> losses = Column("out", "loss");
  fs::resize_file(folder() / "out/checkpoints/s12/rank-00001.safetensors", 100);
  fs::remove(folder() / "out/checkpoints/s10/manifest.json");
  fs::copy(folder() / "out", folder() / "lost", fs::copy_options::recursive);
  EXPECT_THAT(
      Run("out", 2, set).out,
      AllOf(
          HasSubstr(
              "Passed over out/checkpoints/s12, which is damaged: out/checkpoints/s12/rank-00001"),
          HasSubstr("Passed over out/checkpoints/s10"), HasSubstr("after step 5")));
  EXPECT_EQ(Column("out", "loss"), losses);
  EXPECT_THAT(CheckpointsOf("out"),
              ElementsAre("s10", "s10.damaged-1", "s12", "s12.damaged-1", "s5"));

  Write("lost/checkpoints/s5/note-data.txt", "");
  EXPECT_THAT(Run("lost", 2, set), FailsWith(2, "Every checkpoint in lost/checkpoints is damaged"));
  EXPECT_THAT(Trainer({"eval", "--out=lost"}), FailsWith(2, "Every checkpoint"));
  EXPECT_EQ(Column("lost", "loss"), losses);
  EXPECT_THAT(CheckpointsOf("lost"), ElementsAre("s10", "s12", "s5"));
}

TEST_F(ResumeTest, EvalTakesItsModelAndDataFromTheCheckpoint) {
  ASSERT_THAT(Run("out", 4,
                  "validate_every_steps: 6 checkpoint { every_steps: 6 } parallelism { tensor { "
                  "degree: 2 } }"),
              Succeeds());
  for (size_t i = 0; const char* const flag : {"--step=6", "--ranks=3"}) {
    const Outcome outcome = Trainer({"eval", "--out=out", flag});
    ASSERT_THAT(outcome, Succeeds());
    EXPECT_NEAR(std::stod(outcome.out.substr(outcome.out.rfind(' '))),
                Column("out", "validation_loss").at(i++), 2e-6);
  }
  EXPECT_THAT(Trainer({"eval", "--out=out", "--step=7"}), FailsWith(2, "It has those of 6, 12."));
  EXPECT_THAT(Trainer({"eval", "--out=out", "--set=model { llama { rope_theta: 5 } }"}),
              FailsWith(2, "rope_theta was 10000, and is now 5"));
}

TEST_F(ResumeTest, InitTakesTheWeightsAlone) {
  ASSERT_THAT(Run("first", 2), Succeeds());
  const std::string whole =
      "model { llama { dropout: 0 } } data { global_batch_size: 10 } steps: 1 ";
  for (int i = 0;
       const std::string from : {"first", "first/checkpoints", "first/checkpoints/ep2-ba12"}) {
    const std::string out = absl::StrCat("out", ++i);
    ASSERT_THAT(Run(out, i, absl::StrCat(whole, "init { from: '", from, "' }")), Succeeds());
    EXPECT_THAT(Column(out, "loss"),
                Pointwise(DoubleNear(1e-6), Column("first", "validation_loss")));
    EXPECT_THAT(Column(out, "learning_rate"), ElementsAre(0.001));
  }
  EXPECT_THAT(Run("out", 2, "model { llama { layers: 2 } } init { from: 'first' }"),
              FailsWith(2, "Missing:\n  model.layers.1."));
  EXPECT_THAT(Run("out", 2,
                  "model { llama { mlp_bias: false } } init { from: 'first' allow_missing: true }"),
              FailsWith(2, "Extra:\n  model.layers.0.mlp.down_proj.bias"));
  EXPECT_THAT(Run("out", 1, "init { from: 'none' }"),
              FailsWith(2, "--set: init.from: Cannot read none"));
  EXPECT_FALSE(fs::exists(folder() / "out"));

  // With all of them skipped, the weights are those of a new model.
  ASSERT_THAT(Run("fresh", 3, "model { llama { layers: 2 } }"), Succeeds());
  ASSERT_THAT(Run("out", 3,
                  "model { llama { layers: 2 } } init { from: 'first' allow_missing: true } "
                  "parallelism { fsdp { load_planner { rules [{ pattern: 'model.layers.0.*' skip: "
                  "true }, { pattern: '*m*' skip: true }] } } }"),
              Succeeds());
  ExpectSameRun("out", "fresh");
}

TEST_F(ResumeTest, PlannersApplyOnceAndNeverSpoilAResume) {
  ASSERT_THAT(Run("first", 1,
                  "steps: 2 parallelism { fsdp { save_planner { rules { pattern: 'model.*' rename: "
                  "'old.*' } } } }"),
              Succeeds());
  const std::string set =
      "init { from: 'first' } parallelism { fsdp { load_planner { rules [{ pattern: 'old.*' "
      "rename: 'model.*' }, { pattern: 'lm_head.*' skip: true }] } save_planner { rules { pattern: "
      "'*' rename: 'new.*' } } } } ";
  EXPECT_THAT(Run("whole", 2, set).out, HasSubstr("1 tensors start afresh"));
  ASSERT_THAT(Run("out", 2, set + "steps: 6"), Succeeds());
  ASSERT_THAT(Run("out", 2, set), Succeeds());
  ExpectSameRun("out", "whole");

  const std::string rules = "{ rules { pattern: 'optimizer/*' skip: true } } } }";
  ASSERT_THAT(Run("light", 2, "steps: 2 parallelism { fsdp { save_planner " + rules), Succeeds());
  EXPECT_THAT(Run("light", 2), FailsWith(2, "skip it in parallelism.fsdp.load_planner"));
  EXPECT_THAT(Run("light", 2, "parallelism { fsdp { load_planner " + rules).out,
              HasSubstr("31 tensors start afresh"));
  EXPECT_THAT(
      Run("typo", 2,
          "parallelism { fsdp { save_planner { rules { pattern: 'optimiser/*' skip: true } } } }"),
      FailsWith(2, "applies to no tensor"));
}

TEST_F(ResumeTest, ASavePlannerCanCast) {
  ASSERT_THAT(Run("out", 1,
                  "steps: 1 parallelism { fsdp { save_planner { rules { pattern: 'lm_head.*' cast: "
                  "BFLOAT16 } } } }"),
              Succeeds());
  EXPECT_THAT(ReadText(folder() / "out/checkpoints/ep0-ba1/manifest.json"), HasSubstr("BF16"));
}

TEST_F(ResumeTest, AnyOptionsResumeARunAndEvalKeepsItsFp8) {
  const std::string fp8 = "fp8 { enabled: true } ";
  const std::string wide = "data { param_dtype: FLOAT64 } ";
  ASSERT_THAT(Run("whole", 1, fp8 + "parallelism { " + wide + "}"), Succeeds());
  ASSERT_THAT(Run("out", 4,
                  fp8 + "steps: 5 parallelism { " + wide +
                      "fsdp { ignored_modules: '*.mlp' cpu_offload: true te_shard_fp8_weight: true "
                      "} tensor { degree: 2 layer_plan { pattern: '*.mlp' style: ROW_WISE } } }"),
              Succeeds());
  ASSERT_THAT(
      Run("out", 2, fp8 + "parallelism { " + wide + "tensor { degree: 2 enable_async: true } }"),
      Succeeds());
  ExpectSameRun("out", "whole", 1e-10);
  EXPECT_THAT(Trainer({"eval", "--out=out"}).out, HasSubstr("float64 and fp8"));
}

TEST_F(ResumeTest, NoLoadPlannerDiscardsTrainedWeightsOrGoesUnused) {
  const auto planner = [](const std::string& rules) {
    return "parallelism { fsdp { load_planner { rules [" + rules + "] } } } ";
  };
  const std::string head = "{ pattern: 'lm_head.*' skip: true }";
  const std::string optimizer = "{ pattern: 'optimizer/*' skip: true }";
  EXPECT_THAT(Run("first", 1, planner(head)), FailsWith(2, "load_planner has rules, but neither"));
  ASSERT_THAT(Run("first", 1, "steps: 1"), Succeeds());
  EXPECT_THAT(Run("first", 1, planner(head)),
              FailsWith(2, "would discard the trained lm_head.weight"));
  ASSERT_THAT(Run("out", 1, "steps: 1 init { from: 'first' } " + planner(head)), Succeeds());
  EXPECT_THAT(Run("out", 1, planner(head + "," + optimizer)).out,
              HasSubstr("; 31 tensors start afresh"));
  EXPECT_THAT(Trainer({"export", "--out=out", "--to=new",
                       "--set=" + planner("{ pattern: 'a' rename: 'b' }")}),
              FailsWith(2, "takes no new rules"));
}

TEST_F(ResumeTest, ASignalCutsValidationShort) {
  Write("long.txt", std::string(50'000'000, 'a'));
  Process process(
      Command(Flags("out", 2, "validate_every_steps: 2 data { validation_files: 'long.txt' }")),
      folder());
  WaitForAStepAfter(0, process);
  kill(process.pid(), SIGUSR1);
  EXPECT_THAT(process.Wait(), FailsWith(75, "Stopped by a signal after step 2"));
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba2"));
}

TEST_F(ResumeTest, ABadTokenFarIntoAFileSavesWhatWasLearnt) {
  std::string text(2'000'000, 'a');
  text[300'000] = '\xFF';
  Write("a.txt", text);
  EXPECT_THAT(Run("out", 2, "data { shuffle: false global_batch_size: 4096 validation_files: [] }"),
              FailsWith(2, "a.txt has the token 255 at offset 300000"));
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba4"));
}

// A fixture is never written again: it stands for what users have stored.
TEST_F(ResumeTest, ACheckpointOfEveryFormatVersionResumes) {
  int versions = 0;
  for (const fs::path& version : fs::directory_iterator(Runfile("tests/checkpoints"))) {
    if (!version.filename().string().starts_with("v")) continue;
    ++versions;
    for (const fs::path& checkpoint : fs::directory_iterator(version / "checkpoints")) {
      fs::remove_all(folder() / "out");
      fs::create_directories(folder() / "out/checkpoints");
      fs::copy(checkpoint, folder() / "out/checkpoints" / checkpoint.filename(),
               fs::copy_options::recursive);
      fs::copy(version / "text.txt", folder(), fs::copy_options::overwrite_existing);
      ASSERT_THAT(Trainer({"--config=" + (checkpoint / "note-config.textproto").string(),
                           "--out=out", "--ranks=2", "--set=steps: 5"}),
                  Succeeds());
      const std::vector<double> losses = Column("out", "loss");
      const std::vector<double> wanted = Column(version, "loss");
      ASSERT_THAT(losses.size(), testing::AnyOf(3, 4));
      EXPECT_THAT(losses, Pointwise(DoubleNear(1e-5),
                                    std::vector(wanted.end() - std::ssize(losses), wanted.end())));
    }
  }
  EXPECT_EQ(versions, 1);
}

}  // namespace
}  // namespace tessera
