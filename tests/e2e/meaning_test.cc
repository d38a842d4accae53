// A mistake never trains or measures something else in silence.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/support/soak.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::DoubleNear;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;

// A NumPy file of one-byte values, such as "u1".
std::string Npy(const std::string& type, const std::string& values) {
  const std::string header = absl::StrFormat(
      "{'descr': '|%s', 'fortran_order': False, 'shape': (%d,), }\n", type, values.size());
  return absl::StrFormat("\x93NUMPY\1%c%c%c%s%s", 0, header.size(), 0, header, values);
}

std::string Letters(size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += static_cast<char>('a' + i * i % 23);
  return text;
}

class MeaningTest : public TrainerFixture {
 protected:
  Outcome Run(const std::string& set, const std::string& out = "out") const {
    return Trainer({kTiny, "--ranks=1", "--out=" + out, "--set=" + set});
  }
};

TEST_F(MeaningTest, InitFromTakesTheStoredModelsSettings) {
  ASSERT_THAT(Run("model { llama { rope_theta: 7 init_std: 0.5 } }", "base"), Succeeds());
  ASSERT_THAT(Trainer({"export", "--out=base", "--to=folder"}), Succeeds());
  fs::copy(folder() / "folder/model.safetensors", folder() / "folder/other.safetensors");
  for (int i = 0;
       const char* const from : {"base", "base/checkpoints/ep0-ba4/rank-00000.safetensors",
                                 "folder", "folder/other.safetensors"}) {
    const std::string out = absl::StrCat("out", ++i);
    ASSERT_THAT(Trainer({"--ranks=1", "--out=" + out,
                         absl::StrCat("--set=data { sequence_length: 16 } steps: 1 optimizer { "
                                      "learning_rate: 0 } init { from: '",
                                      from, "' }")}),
                Succeeds());
    EXPECT_THAT(ReadText(folder() / out / "config.textproto"), HasSubstr("rope_theta: 7\n"));
    EXPECT_EQ(Column(out, "validation_loss"), Column("base", "validation_loss")) << from;
  }
}

TEST_F(MeaningTest, TokensMayMoveOrChangeFormatBetweenStartsButNoneMayBeEdited) {
  std::string text = Letters(3'000'000);
  Write("a.txt", text);
  ASSERT_THAT(Run("data { files: 'a.txt' }"), Succeeds());
  Write("b.npy", Npy("u1", text));
  EXPECT_THAT(Run("data { files: 'b.npy' } steps: 5"), Succeeds());
  text[700'001] = 'z';
  Write("b.npy", Npy("u1", text));
  EXPECT_THAT(Run("data { files: 'b.npy' } steps: 6"),
              FailsWith(2, "b.npy no longer holds what the run began with"));
  EXPECT_EQ(Metrics("out").size(), 5);
}

TEST_F(MeaningTest, DataWithNoTargetIsAnErrorAndAStepWithNoneHasNoLoss) {
  Write("a.npy", Npy("u1", Letters(65)));
  Write("a.mask.npy", Npy("b1", std::string(65, '\0')));
  const std::string data = "data { files: 'a.npy' global_batch_size: 1 shuffle: false }";
  EXPECT_THAT(Run(data), FailsWith(2, "The training data has no target"));
  EXPECT_THAT(Run("data { validation_files: 'a.npy' }"),
              FailsWith(2, "validation data has no target"));
  Write("a.mask.npy", Npy("b1", std::string(60, '\0') + std::string(5, '\1')));
  ASSERT_THAT(Run(data), Succeeds());
  EXPECT_EQ(Metrics("out").size(), 4);
  EXPECT_EQ(Column("out", "loss").size(), 1);
  EXPECT_EQ(Column("out", "cross_entropy").size(), 1);
}

TEST_F(MeaningTest, OlmoCoresMasksHideTargetsUnlessTheyAreTurnedOff) {
  Write("token_ids_0.npy", Npy("u1", Letters(65)));
  Write("labels_mask_0.npy", std::string(65, '\0'));
  EXPECT_THAT(Run("data { files: '*.npy' }"), FailsWith(2, "has no target"));
  EXPECT_THAT(Run("data { files: '*.npy' olmo_label_masks: false }"), Succeeds());
}

TEST_F(MeaningTest, NeitherALinkNorAMixtureNorLabelsHideAMasksMeaning) {
  fs::create_directory(folder() / "store");
  Write("store/a.npy", Npy("u1", Letters(65)));
  Write("store/a.mask.npy", Npy("b1", std::string(65, '\0')));
  Write("b.txt", Letters(65));
  fs::create_symlink("store/a.npy", folder() / "link.npy");
  EXPECT_THAT(
      Run("data { sources { files: 'b.txt' weight: 9 } sources { files: 'link.npy' weight: 1 } }"),
      FailsWith(2, "The training data in link.npy"));
  EXPECT_THAT(Run("data { files: 'link.npy' follow_links: false }"), Succeeds());
  Write("store/a.mask.npy", Npy("i1", std::string(65, static_cast<char>(-100))));
  EXPECT_THAT(Run("data { files: 'link.npy' }", "new"), FailsWith(2, "it has the value -100"));
  EXPECT_THAT(Run("data { files: 'link.npy' check_content: false }", "new"), Succeeds());
}

TEST_F(MeaningTest, TwoManifestsMayNotShareAnAlignment) {
  Write("a.a3m", ">query\nACDE\n>other\nACDF\n");
  for (const char* const name : {"train.jsonl", "held-out.jsonl"})
    Write(name, R"({"alignments": ["a.a3m"]})");
  EXPECT_THAT(Run("model { evoformer { blocks: 1 } } data { files: 'train.jsonl' validation_files: "
                  "'held-out.jsonl' }"),
              FailsWith(2, "a.a3m is in data.files too"));
}

TEST_F(MeaningTest, ValidationOnATrainingFileMustBeAskedFor) {
  Write("a.txt", Letters(100));
  fs::create_symlink("a.txt", folder() / "link.txt");
  for (const char* const name : {"a.txt", "./a*.txt", "link.txt"}) {
    EXPECT_THAT(Run(absl::StrCat("data { files: 'a.txt' validation_files: '", name, "' }")),
                FailsWith(2, "data.validate_on_training_files"));
  }
  EXPECT_THAT(
      Run("data { files: 'a.txt' validation_files: 'a.txt' validate_on_training_files: true }"),
      Succeeds());
}

TEST_F(MeaningTest, EvalNeedsACheckpointAndTakesItsOwnFolder) {
  ASSERT_THAT(Run(""), Succeeds());
  EXPECT_THAT(Trainer({"eval", kTiny, "--out=typo"}), FailsWith(2, "no checkpoint in typo"));
  EXPECT_FALSE(fs::exists(folder() / "typo"));
  EXPECT_THAT(Trainer({"eval", "--out=out/checkpoints/ep0-ba4", "--ranks=1"}).out,
              HasSubstr(absl::StrFormat("loss %.6f", Column("out", "validation_loss").at(0))));
  EXPECT_THAT(Run("", "out/checkpoints/ep0-ba4"), FailsWith(2, "is a checkpoint"));
}

TEST_F(MeaningTest, ValidationLossIsTheCrossEntropyWithTheBalanceBesideIt) {
  ASSERT_THAT(Run("model { llama { moe { experts: 4 balance_weight: 1 } } }"), Succeeds());
  const nlohmann::json last = Metrics("out").back();
  EXPECT_EQ(last["validation_loss"], last["validation_cross_entropy"]);
  EXPECT_GT(last["validation_expert_balance"], 0.9);
  EXPECT_GT(last["loss"].get<double>(), last["cross_entropy"].get<double>() + 0.9);
}

TEST_F(MeaningTest, TheLastStepOfADecayStillLearns) {
  ASSERT_THAT(Run("optimizer { learning_rate: 0.4 schedule { decay: LINEAR } }"), Succeeds());
  EXPECT_THAT(Column("out", "learning_rate"),
              Pointwise(DoubleNear(1e-12), std::vector{0.4, 0.3, 0.2, 0.1}));
  const std::string decay = "optimizer { schedule { decay: LINEAR ";
  ASSERT_THAT(Run(decay + "final_learning_rate: 0 } }", "new"), Succeeds());
  EXPECT_THAT(Run(decay + "} } steps: 5", "new").out,
              HasSubstr("final_learning_rate was 0, and is now unset"));
}

TEST_F(MeaningTest, ALeadingZeroIsNotOctal) {
  EXPECT_THAT(Run("steps: 010"), FailsWith(2, "010"));
  EXPECT_THAT(Run("steps: 1 seed: 0 optimizer { learning_rate: 0.010 epsilon: 1e-08 } # 010"),
              Succeeds());
}

TEST_F(MeaningTest, NamesStayTextOnTheTerminalInLogsAndInHints) {
  Write("a\x1B[2J\nstep 9.txt", Letters(100));
  const Outcome outcome = Run("data { files: 'a*.txt' }");
  ASSERT_THAT(outcome, Succeeds());
  for (const std::string& text :
       {outcome.out, ReadText(folder() / "out/rank-0.log"),
        Run("data { files: 'a*.txt' sequence_length: 999 }", "new").err}) {
    EXPECT_THAT(text,
                AllOf(HasSubstr("step 9.txt"), Not(HasSubstr("\x1B")), Not(HasSubstr("\nstep 9"))));
  }
  EXPECT_THAT(Run("init { from: 'moe.experts-8' }", "new"), FailsWith(2, "read moe.experts-8"));
  ASSERT_THAT(Run("", "a b;$c"), Succeeds());
  EXPECT_THAT(Run("seed: 2", "a b;$c"), FailsWith(2, "--config='a b;$c/checkpoints/"));
}

TEST_F(MeaningTest, ACorpusMayHaveMoreFilesThanAProcessHasMappings) {
  const int files = Soaks() ? 500'000 : 70'000;
  fs::create_directory(folder() / "corpus");
  for (int i = 0; i < files; ++i) {
    const auto name = [](int number) { return absl::StrCat("corpus/", number, ".txt"); };
    if (i % 1000 == 0) {
      Write(name(i), Letters(17));
    } else {
      fs::create_hard_link(folder() / name(i - i % 1000), folder() / name(i));
    }
  }
  ASSERT_THAT(Run("data { files: 'corpus/*.txt' }"), Succeeds());
  EXPECT_DOUBLE_EQ(Column("out", "epoch").at(0), 8.0 / files);
  fs::remove_all(folder() / "corpus");
}

// This fixture relies on each default that config version 2 has changed, and leaves them all out.
TEST_F(MeaningTest, ARunFromBeforeADefaultChangedResumesAsItWasTrained) {
  const fs::path stored = Runfile("tests/checkpoints/config_v1");
  for (const fs::path config : {"run.textproto", "out/checkpoints/ep0-ba2/note-config.textproto"}) {
    fs::remove_all(folder() / "out");
    fs::copy(stored, folder(), fs::copy_options::recursive | fs::copy_options::overwrite_existing);
    for (const char* const limit : {"max_seconds: 0.001", ""}) {  // The second resumes a new save.
      const Outcome outcome = Trainer(
          {"--config=" + config.string(), "--out=out", "--ranks=2", absl::StrCat("--set=", limit)});
      EXPECT_EQ(outcome.status, *limit == 0 ? 0 : 75) << outcome.err;
    }
    for (const char* const key : {"loss", "learning_rate", "validation_loss"}) {
      EXPECT_THAT(Column("out", key), Pointwise(DoubleNear(1e-5), Column("unbroken", key))) << key;
    }
  }
}

}  // namespace
}  // namespace tessera
