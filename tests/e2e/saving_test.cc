// With default settings, a run's work and the user's own files are never lost.
#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kEndless = "--set=steps: 100000000";

class SavingTest : public TrainerFixture {
 protected:
  Outcome Run(const std::string& set, const std::string& command = "train") const {
    return Trainer({command, kTiny, "--ranks=1", "--out=out", "--set=" + set});
  }

  void AwaitLog(const Process& process, const std::string& text) const {
    while (!process.HasEnded() && !absl::StrContains(ReadText(folder() / "out/rank-0.log"), text)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  // The content of each file of the run, but for its logs.
  std::map<fs::path, std::string> Record() const {
    std::map<fs::path, std::string> files;
    for (const fs::path& file : fs::recursive_directory_iterator(folder() / "out")) {
      if (fs::is_regular_file(file) && file.extension() != ".log") files[file] = ReadText(file);
    }
    return files;
  }
};

TEST_F(SavingTest, StartUpSaysWhenItWillSave) {
  EXPECT_THAT(Run("").out, HasSubstr("Saving:     every 10 minutes, on a stop and at the end"));
}

TEST_F(SavingTest, TheNewestTwoTimedCheckpointsStayBesideThoseThatWereAskedFor) {
  ASSERT_THAT(Run("steps: 12 checkpoint { every_seconds: 1e-9 every_steps: 5 background: false }"),
              Succeeds());
  EXPECT_THAT(CheckpointsOf("out"),
              ElementsAre("ep0-ba10", "ep0-ba11", "ep0-ba12", "ep0-ba5", "ep0-ba9"));
}

TEST_F(SavingTest, ASecondCtrlCStopsAtOnce) {
  Process process(Command({kTiny, kEndless, "--ranks=2", "--out=out"}), folder());
  AwaitLog(process, "] step");
  kill(process.Children().at(0), SIGSTOP);  // So the save that the first asks for never ends.
  kill(process.pid(), SIGINT);
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  EXPECT_FALSE(process.HasEnded());
  kill(process.pid(), SIGINT);
  EXPECT_THAT(process.Wait(), FailsWith(1, "Interrupt"));
}

TEST_F(SavingTest, TheLastStepIsSavedBeforeItIsValidated) {
  Write("long.txt", std::string(50'000'000, 'a'));
  const Process process(
      Command({kTiny, "--ranks=1", "--out=out", "--set=data { validation_files: 'long.txt' }"}),
      folder());
  AwaitLog(process, "Saved ");
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba4"));
  EXPECT_THAT(Column("out", "validation_loss"), testing::IsEmpty());
}

TEST_F(SavingTest, MetricsThatCannotBeWrittenStopTheRunAfterASave) {
  Process process(Command({kTiny, kEndless, "--ranks=2", "--out=out"}), folder());
  AwaitLog(process, "] step");
  fs::create_symlink("/dev/full", folder() / "full");
  fs::rename(folder() / "full", folder() / "out/metrics.jsonl");
  EXPECT_THAT(process.Wait(), FailsWith(1, "out/metrics.jsonl"));
  EXPECT_EQ(CheckpointsOf("out").size(), 1);
}

TEST_F(SavingTest, BrokenWeightsNeverReplaceTheLastGoodCheckpoint) {
  const std::string keep = "checkpoint { every_steps: 1 keep_last: 1 } ";
  ASSERT_THAT(Run(keep), Succeeds());
  for (const char* const steps : {"steps: 5", "steps: 9"}) {
    EXPECT_THAT(Run(keep + steps + " optimizer { learning_rate: 1e30 }"), FailsWith(1, "broken"));
    EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba4", "ep0-ba5.diverged"));
  }
  EXPECT_THAT(Run(keep + "steps: 5").out, HasSubstr("after step 4"));
}

TEST_F(SavingTest, TheLastCheckpointBeforeAnExplosionOutlivesRestarts) {
  const std::string keep = "checkpoint { every_steps: 2 keep_last: 1 } ";
  ASSERT_THAT(Run(keep), Succeeds());
  EXPECT_THAT(Run(keep + "steps: 10 optimizer { learning_rate: 30 }").out,
              HasSubstr("The loss has exploded after step 5"));
  ASSERT_THAT(Run(keep + "steps: 14"), Succeeds());
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba14", "ep0-ba4", "ep0-ba4.before-explosion"));
}

TEST_F(SavingTest, AFolderOfTheUsersWithACheckpointsNameStopsNoSave) {
  fs::create_directories(folder() / "out/checkpoints/ep0-ba4");
  Write("out/checkpoints/ep0-ba4/README", "");
  ASSERT_THAT(Run(""), Succeeds());
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba4", "ep0-ba4+2"));
  EXPECT_THAT(Run("steps: 5").out, HasSubstr("after step 4"));
}

TEST_F(SavingTest, ADiskWithNoRoomIsFoundAtOnceAndLogsNeverTakeTheRoomOfASave) {
  const auto run_on = [&](const std::string& disk) {
    fs::create_directories(folder() / disk);
    if (!MountOwnDisk(folder() / disk, disk)) return std::optional<Outcome>();
    return std::optional(Trainer({kTiny, kEndless, "--ranks=2", "--out=" + disk}));
  };
  const std::optional<Outcome> small = run_on("size=100k");
  if (!small) GTEST_SKIP() << "It needs user namespaces.";
  EXPECT_THAT(*small, FailsWith(2, "There is no room for a checkpoint"));
  EXPECT_THAT(run_on("nr_inodes=14").value(), FailsWith(2, "free inodes"));
  EXPECT_THAT(run_on("size=500k").value(), FailsWith(1, "No space left"));
  EXPECT_THAT(CheckpointsOf("size=500k"), ElementsAre(testing::StartsWith("ep0-ba")));
}

TEST_F(SavingTest, HostsThatShareNoFolderAreFoundBeforeTheFirstStepEachTime) {
  for (const auto& [first, second] : {std::pair{"a", "b"}, {"b", "a"}}) {
    const auto host = [&, port = FreePort()](int index, const std::string& disk) {
      fs::create_directories(folder() / disk);
      return Process(Command({kTiny, "--ranks=1", "--hosts=2", "--out=out",
                              absl::StrCat("--host_index=", index),
                              absl::StrCat("--rendezvous=localhost:", port)}),
                     folder() / disk);
    };
    const Process other = host(1, second);
    const Outcome outcome = host(0, first).Wait();
    EXPECT_THAT(outcome, FailsWith(2, "Not all ranks see out/checkpoints"));
    EXPECT_THAT(outcome.out, Not(HasSubstr("\nstep")));
  }
}

TEST_F(SavingTest, TheLockMayBeDoneWithout) {
  ASSERT_THAT(Run("checkpoint { lock: false }"), Succeeds());
  EXPECT_THAT(CheckpointsOf("out"), ElementsAre("ep0-ba4"));
  EXPECT_FALSE(fs::exists(folder() / "out/checkpoints/.lock"));
}

TEST_F(SavingTest, TheUsersOwnFilesAreNeitherMovedNorOverwritten) {
  fs::create_directories(folder() / "out/pictures");
  const std::vector<std::string> files = {"config.textproto", "report.html", "trace.json",
                                          "pictures/cat-1.png"};
  for (const std::string& file : files) Write("out/" + file, "# mine");
  for (int run = 0; run < 2; ++run) ASSERT_THAT(Run("checkpoint { enabled: false }"), Succeeds());
  for (const std::string& file : files) EXPECT_EQ(ReadText(folder() / "out" / file), "# mine");
  Write("out/metrics.jsonl", R"({"step": 1, "accuracy": 1})");
  EXPECT_THAT(Run(""), FailsWith(2, "metrics.jsonl was not written by the trainer"));
}

TEST_F(SavingTest, EvalAndARerunThatTakesNoStepLeaveTheRecordAsItIs) {
  ASSERT_THAT(Run(""), Succeeds());
  const auto before = Record();
  EXPECT_THAT(Run("optimizer { learning_rate: 0.5 }"), Succeeds());
  EXPECT_THAT(Run("", "eval"), Succeeds());
  EXPECT_TRUE(Record() == before);
}

TEST_F(SavingTest, AResumeListsEachChangeAndTheRecordHasBothSettings) {
  ASSERT_THAT(Run("optimizer { learning_rate: 0.01 }"), Succeeds());
  EXPECT_THAT(Run("steps: 6").out,
              testing::AllOf(HasSubstr("optimizer.learning_rate was 0.01, and is now 0.0003"),
                             HasSubstr("steps was 4, and is now 6")));
  EXPECT_THAT(ReadText(folder() / "out/settings/from-step-1.textproto"),
              HasSubstr("learning_rate: 0.01"));
  EXPECT_EQ(ReadText(folder() / "out/settings/from-step-5.textproto"),
            ReadText(folder() / "out/config.textproto"));
}

}  // namespace
}  // namespace tessera
