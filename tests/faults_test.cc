// `verify`, and how a job starts and ends when things go wrong.
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "tests/trainer_fixture.h"

namespace tessera {
namespace {

using testing::HasSubstr;
using testing::Not;

class FaultsTest : public TrainerFixture {
 protected:
  Outcome Toy(const std::string& net, std::vector<std::string> arguments) const {
    arguments.push_back(
        absl::StrCat("--set=model { custom { [type.googleapis.com/toy.Net] { ", net,
                     " } } } data { custom { [type.googleapis.com/toy.Waves] {} } }"));
    return Process(Command(arguments, "tests/toy_trainer"), folder()).Wait();
  }

  // Waits until a trainer with --out=out has taken a step, and gives its ranks' process ids.
  std::vector<pid_t> RanksOf(const Process& launcher) const {
    while (ReadText(folder() / "out/metrics.jsonl").empty()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    std::vector<pid_t> ranks;
    for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
      const std::string parent = absl::StrCat("\nPPid:\t", launcher.pid(), "\n");
      if (absl::StrContains(ReadText(entry.path() / "status"), parent)) {
        ranks.push_back(std::stoi(entry.path().filename()));
      }
    }
    std::ranges::sort(ranks);
    return ranks;
  }
};

constexpr const char* kTensor2 = "--set=parallelism { tensor { degree: 2 } }";

int FreePort() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  close(probe);
  return ntohs(address.sin_port);
}

std::vector<std::string> AsRank(int rank, int port) {
  return {absl::StrCat("RANK=", rank), "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1",
          absl::StrCat("MASTER_PORT=", port)};
}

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

TEST_F(FaultsTest, VerifyNamesExactlyTheParameterWithAPlantedFault) {
  EXPECT_THAT(Toy("", {"verify", "--ranks=4", kTensor2}), Succeeds());
  const Outcome outcome = Toy("skip_copy: true", {"verify", "--ranks=4", kTensor2});
  EXPECT_THAT(outcome, FailsWith(1, "  gain\n"));
  EXPECT_THAT(outcome.err, Not(HasSubstr("weight")));
}

TEST_F(FaultsTest, VerifyWorksInFloat64UnlessTold) {
  const std::string fsdp = "--config=" + Runfile("configs/fsdp.textproto");
  const Outcome usual = Trainer({"verify", fsdp, "--ranks=4", kTensor2});
  EXPECT_THAT(usual, Succeeds());
  EXPECT_THAT(usual.out, HasSubstr("Against:    1 rank, in float64"));
  for (const std::string dtype : {"FLOAT32", "BFLOAT16"}) {
    const Outcome told = Trainer({"verify", fsdp, "--ranks=4", kTensor2,
                                  "--set=parallelism { data { param_dtype: " + dtype + " } }"});
    EXPECT_THAT(told, Succeeds());
    EXPECT_THAT(told.out, Not(HasSubstr("float64")));
  }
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
  }
}

TEST_F(FaultsTest, ARankThatThrowsEndsTheJobWithItsMessage) {
  EXPECT_THAT(Toy("throw_at_step: 2", {"--ranks=2", kTensor2}),
              FailsWith(1, "Rank 1: The toy broke"));
}

TEST_F(FaultsTest, CtrlCOrADeadRankLeavesNoProcess) {
  for (const bool interrupt : {true, false}) {
    std::filesystem::remove_all(folder() / "out");
    Process launcher(Command({kTiny, "--set=steps: 100000000", "--ranks=3", "--out=out"}),
                     folder());
    const std::vector<pid_t> ranks = RanksOf(launcher);
    ASSERT_EQ(ranks.size(), 3);
    kill(interrupt ? launcher.pid() : ranks[1], interrupt ? SIGINT : SIGKILL);
    EXPECT_THAT(launcher.Wait(), FailsWith(1, interrupt ? "Interrupt" : "was ended by signal 9"));
    for (const pid_t rank : ranks) {
      EXPECT_FALSE(std::filesystem::exists(absl::StrCat("/proc/", rank)));
    }
  }
}

TEST_F(FaultsTest, TorchrunsVariablesStartTheSameJob) {
  ASSERT_THAT(Trainer({kTiny, "--ranks=2", "--out=ours"}), Succeeds());
  const int port = FreePort();
  Process second(Command({kTiny, "--out=theirs"}), folder(), AsRank(1, port));
  EXPECT_THAT(Process(Command({kTiny, "--out=theirs"}), folder(), AsRank(0, port)).Wait(),
              Succeeds());
  const Outcome quiet = second.Wait();
  EXPECT_THAT(quiet, Succeeds());
  EXPECT_EQ(quiet.out, "");
  EXPECT_EQ(Column("theirs", "loss"), Column("ours", "loss"));
}

TEST_F(FaultsTest, ARankThatNeverComesIsMissed) {
  Process alone(Command({"--set=parallelism { timeout_seconds: 1 }"}), folder(),
                AsRank(0, FreePort()));
  EXPECT_THAT(alone.Wait(), FailsWith(1, "Only 1 of 2 ranks joined"));
}

TEST_F(FaultsTest, AFileThatOneRankLacksStopsAllAsBadInput) {
  Write("text.txt", std::string(100, 'a'));
  std::filesystem::create_directory(folder() / "elsewhere");
  const std::vector<std::string> command = Command({kTiny, "--set=data { files: 'text.txt' }"});
  const int port = FreePort();
  Process second(command, folder() / "elsewhere", AsRank(1, port));
  EXPECT_THAT(Process(command, folder(), AsRank(0, port)).Wait(), FailsWith(2, "(On rank 1.)"));
  EXPECT_EQ(second.Wait().status, 2);
}

}  // namespace
}  // namespace tessera
