// How the ranks of a job start, find each other and end, under each launcher.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <thread>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::HasSubstr;
using Texts = std::vector<std::string>;

void Await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

bool IsRunning(pid_t pid) {
  const std::string status = ReadText(absl::StrCat("/proc/", pid, "/stat"));
  return !status.empty() && !absl::StrContains(status, ") Z ");
}

class LaunchTest : public TrainerFixture {
 protected:
  // Waits until a trainer with --out=out has taken a step, and gives its ranks' process ids.
  std::vector<pid_t> RanksOf(const Process& launcher) const {
    Await([&] { return !ReadText(folder() / "out/metrics.jsonl").empty(); });
    return launcher.Children();
  }

  // Gives the outcome of the first rank, which the second must share.
  Outcome Pair(const Texts& first, const Texts& second,
               const std::function<Texts(int)>& environment) const {
    Process other(Command(second), folder(), environment(1));
    Outcome outcome = Process(Command(first), folder(), environment(0)).Wait();
    EXPECT_EQ(other.Wait().status, outcome.status);
    return outcome;
  }

  // Gives a way to start a job's hosts, of one rank each.
  auto TwoHosts(int steps) const {
    return [this, steps, port = FreePort()](int index, int restarts) {
      return Process(
          Command({kTiny, absl::StrCat("--set=parallelism { timeout_seconds: 60 } steps: ", steps),
                   "--ranks=1", "--hosts=2", "--out=out", absl::StrCat("--max_restarts=", restarts),
                   absl::StrCat("--host_index=", index),
                   absl::StrCat("--rendezvous=localhost:", port)}),
          folder());
    };
  }
};

std::vector<std::string> AsRank(int rank, int port) {
  return {absl::StrCat("RANK=", rank), "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1",
          absl::StrCat("MASTER_PORT=", port)};
}

TEST_F(LaunchTest, CtrlCOrADeadRankLeavesNoProcess) {
  for (const bool interrupt : {true, false}) {
    std::filesystem::remove_all(folder() / "out");
    Process launcher(Command({kTiny, "--set=steps: 100000000", "--ranks=3", "--out=out"}),
                     folder());
    const std::vector<pid_t> ranks = RanksOf(launcher);
    ASSERT_EQ(ranks.size(), 3);
    kill(interrupt ? launcher.pid() : ranks[1], interrupt ? SIGINT : SIGKILL);
    EXPECT_THAT(
        launcher.Wait(),
        FailsWith(interrupt ? 75 : 1, interrupt ? "Stopped by a signal" : "was ended by signal 9"));
    for (const pid_t rank : ranks) {
      EXPECT_FALSE(std::filesystem::exists(absl::StrCat("/proc/", rank)));
    }
  }
}

TEST_F(LaunchTest, ABrokenPipeEndsNoRank) {
  Texts command = Command({kTiny, "--ranks=2", "--out=out", "--set=steps: 3", "--max_restarts=1"});
  command.insert(command.begin(),
                 {"/bin/bash", "-c", R"(exec > >(true); wait $!; exec "$@")", "-"});
  const Outcome outcome = Process(command, folder()).Wait();
  EXPECT_THAT(outcome, FailsWith(1, "Could not write to standard output"));
  EXPECT_THAT(outcome.err, testing::Not(HasSubstr("Restart")));
  EXPECT_EQ(Metrics("out").size(), 3);
}

TEST_F(LaunchTest, TorchrunsVariablesStartTheSameJob) {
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

TEST_F(LaunchTest, ARankThatNeverComesIsMissed) {
  Process alone(Command({"--set=parallelism { timeout_seconds: 1 }"}), folder(),
                AsRank(0, FreePort()));
  EXPECT_THAT(alone.Wait(), FailsWith(1, "Only 1 of 2 ranks joined"));
}

TEST_F(LaunchTest, APortThatIsTakenIsNamed) {
  const int port = FreePort();
  const Texts endless = Command({kTiny, "--set=steps: 100000000", "--out=out"});
  const Process first(endless, folder(), AsRank(0, port));
  const Process second(endless, folder(), AsRank(1, port));
  RanksOf(first);
  const Outcome outcome = Process(Command({kTiny}), folder(), AsRank(0, port)).Wait();
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr(absl::StrCat(port)));
  EXPECT_FALSE(first.HasEnded());
}

TEST_F(LaunchTest, AJobOnOneHostListensOnTheLoopbackAloneAndItsMemoryIsPrivate) {
  namespace fs = std::filesystem;
  for (const std::string backend : {"GLOO", "SHARED_MEMORY"}) {
    fs::remove_all(folder() / "out");
    const Process launcher(
        Command({kTiny, "--ranks=2", "--out=out",
                 "--set=steps: 100000000 parallelism { backend: " + backend + " }"}),
        folder());
    std::vector<pid_t> processes = RanksOf(launcher);
    processes.push_back(launcher.pid());
    std::set<std::string> sockets;
    int segments = 0;
    for (const pid_t process : processes) {
      for (const auto& file : fs::directory_iterator(absl::StrCat("/proc/", process, "/fd"))) {
        std::error_code closed;
        const std::string target = fs::read_symlink(file, closed);
        if (target.starts_with("socket:")) sockets.insert(target);
        if (!target.starts_with("/memfd:tessera")) continue;
        ++segments;
        EXPECT_EQ(fs::status(file).permissions() & ~fs::perms::owner_all, fs::perms::none);
      }
    }
    int listeners = 0;
    for (const std::string_view line : absl::StrSplit(
             ReadText("/proc/net/tcp") + ReadText("/proc/net/tcp6"), '\n', absl::SkipEmpty())) {
      const Texts columns = absl::StrSplit(line, ' ', absl::SkipEmpty());
      if (columns[3] != "0A" || !sockets.contains("socket:[" + columns[9] + "]")) continue;
      ++listeners;
      EXPECT_THAT(columns[1], testing::MatchesRegex("......7F:....")) << backend;
    }
    EXPECT_GT(listeners, 0);
    EXPECT_EQ(segments > 0, backend == "SHARED_MEMORY");
  }
}

TEST_F(LaunchTest, AFileThatOneRankLacksStopsAllAsBadInput) {
  Write("text.txt", std::string(100, 'a'));
  std::filesystem::create_directory(folder() / "elsewhere");
  const std::vector<std::string> command = Command({kTiny, "--set=data { files: 'text.txt' }"});
  const int port = FreePort();
  Process second(command, folder() / "elsewhere", AsRank(1, port));
  EXPECT_THAT(Process(command, folder(), AsRank(0, port)).Wait(), FailsWith(2, "(On rank 1.)"));
  EXPECT_EQ(second.Wait().status, 2);
}

TEST_F(LaunchTest, SlurmsAndOpenMpisVariablesAndOurFlagsStartTheSameJob) {
  ASSERT_THAT(Trainer({kTiny, "--ranks=2", "--out=ours"}), Succeeds());
  const std::map<std::string, std::function<Texts(int)>> launchers = {
      {"one node",
       [](int rank) -> Texts {
         return {absl::StrCat("SLURM_PROCID=", rank), "SLURM_STEP_NUM_TASKS=2",
                 "SLURM_STEP_NUM_NODES=1", "SLURM_JOB_ID=7", "SLURM_PTY_PORT=1"};
       }},
      {"two nodes",
       [port = FreePort()](int rank) -> Texts {
         return {absl::StrCat("SLURM_PROCID=", rank), "SLURM_STEP_NUM_TASKS=2",
                 "SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NODELIST=127.0.0.[5-6]",
                 absl::StrCat("MASTER_PORT=", port)};
       }},
      {"mpirun", [](int rank) -> Texts {
         return {absl::StrCat("OMPI_COMM_WORLD_RANK=", rank),
                 "OMPI_COMM_WORLD_SIZE=2",
                 "OMPI_COMM_WORLD_LOCAL_SIZE=2",
                 "PMIX_NAMESPACE=a@1",
                 "SLURM_STEP_NUM_TASKS=1",
                 "SLURM_PROCID=0"};
       }}};
  for (const auto& [name, environment] : launchers) {
    EXPECT_THAT(Pair({kTiny, "--out=" + name}, {kTiny, "--out=" + name}, environment), Succeeds());
    EXPECT_EQ(Column(name, "loss"), Column("ours", "loss")) << name;
  }
  const auto flags = [port = FreePort()](int host) -> Texts {
    return {kTiny,
            "--out=flags",
            "--ranks=1",
            "--hosts=2",
            absl::StrCat("--host_index=", host),
            absl::StrCat("--rendezvous=localhost:", port)};
  };
  EXPECT_THAT(Pair(flags(0), flags(1), [](int) { return Texts(); }), Succeeds());
  EXPECT_EQ(Column("flags", "loss"), Column("ours", "loss"));
}

TEST_F(LaunchTest, TheScriptOfASlurmJobIsNoRankAndMpirunAcrossHostsNeedsAnAddress) {
  EXPECT_THAT(Process(Command({kTiny}), folder(), {"SLURM_PROCID=0", "SLURM_NTASKS=64"}).Wait(),
              Succeeds());
  EXPECT_THAT(
      Process(Command({kTiny}), folder(),
              {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_LOCAL_SIZE=1"})
          .Wait(),
      FailsWith(2, "mpirun -x MASTER_ADDR"));
}

TEST_F(LaunchTest, UnderTorchrunAStopIsNoFailureAndASaveOutlivesTheLaunchersKill) {
  const Texts alone = {"RANK=0", "WORLD_SIZE=1", "TORCHELASTIC_RUN_ID=none"};
  const Texts endless = Command({kTiny, "--out=out", "--set=steps: 1000000"});
  {
    const Process killed(endless, folder(), alone);
    const pid_t rank = RanksOf(killed).at(0);
    kill(killed.pid(), SIGKILL);
    Await([&] { return !IsRunning(rank); });
    EXPECT_THAT(CheckpointsOf("out"), testing::IsEmpty());
  }
  std::filesystem::remove_all(folder() / "out");
  // This model's save takes long enough to be caught.
  Texts large = endless;
  large.emplace_back("--set=model { llama { dim: 512 layers: 4 } }");
  const Process stopped(large, folder(), alone);
  const pid_t rank = RanksOf(stopped).at(0);
  kill(stopped.pid(), SIGTERM);
  while (CheckpointsOf("out").empty()) std::this_thread::yield();
  kill(stopped.pid(), SIGKILL);
  Await([&] { return !IsRunning(rank); });
  EXPECT_THAT(CheckpointsOf("out"), testing::ElementsAre(testing::Not(HasSubstr("partial"))));

  large.emplace_back("--set=max_seconds: 0.001");
  const Outcome timed = Process(large, folder(), alone).Wait();
  EXPECT_EQ(timed.status, 0);
  EXPECT_THAT(timed.out, HasSubstr("resumed from"));
}

TEST_F(LaunchTest, ARankThatIsStuckInAFileTimesOutThoughNoneWaitsForIt) {
  // Opening a named pipe blocks as a file system that hangs does.
  ASSERT_THAT(Trainer({kTiny, "--ranks=1", "--out=out"}), Succeeds());
  std::filesystem::remove(folder() / "out/rank-0.log");
  ASSERT_EQ(mkfifo((folder() / "out/rank-0.log").c_str(), 0600), 0);
  EXPECT_THAT(Trainer({kTiny, "--ranks=1", "--out=out",
                       "--set=steps: 5 parallelism { timeout_seconds: 1 }"}),
              FailsWith(1, "Rank 0: It has been blocked for over 1 s"));
}

TEST_F(LaunchTest, RanksThatDifferNameHow) {
  const auto by_hand = [port = FreePort()](int rank) { return AsRank(rank, port); };
  EXPECT_THAT(Pair({kTiny}, {kTiny, "--set=seed: 2"}, by_hand),
              FailsWith(2, "seed is 1 on rank 0, but 2 on another. (On rank 1.)"));
  EXPECT_THAT(Pair({kTiny}, {kTiny, "eval"}, by_hand),
              FailsWith(2, "the command is train on rank 0, but eval"));

  Write("text.txt", std::string(100, 'a'));
  std::filesystem::create_directory(folder() / "elsewhere");
  Write("elsewhere/text.txt", std::string(200, 'a'));
  const Texts command = Command({kTiny, "--set=data { files: 'text.txt' }"});
  const Process second(command, folder() / "elsewhere", by_hand(1));
  EXPECT_THAT(Process(command, folder(), by_hand(0)).Wait(),
              FailsWith(2, "the training data is 6 samples"));
}

TEST_F(LaunchTest, AfterARestartTheLossesAreThoseOfAnUnbrokenRun) {
  const std::string steps = "--set=steps: 300 checkpoint { every_steps: 20 keep_last: 1 }";
  ASSERT_THAT(Trainer({kTiny, steps, "--ranks=2", "--out=unbroken"}), Succeeds());
  Process launcher(Command({kTiny, steps, "--ranks=2", "--out=out", "--max_restarts=1"}), folder());
  const std::vector<pid_t> ranks = RanksOf(launcher);
  while (!absl::StrContains(ReadText(folder() / "out/rank-0.log"), "Saved")) {
    std::this_thread::yield();
  }
  kill(ranks.at(1), SIGKILL);
  const Outcome outcome = launcher.Wait();
  EXPECT_THAT(outcome, FailsWith(0, "Restart 1 of 1."));
  EXPECT_THAT(outcome.out, HasSubstr("resumed from"));
  EXPECT_EQ(Column("out", "loss"), Column("unbroken", "loss"));
  for (const pid_t rank : ranks) {
    EXPECT_FALSE(std::filesystem::exists(
        absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", rank, "_", getuid())));
  }
}

TEST_F(LaunchTest, TwoHostsRestartTogether) {
  const auto host = TwoHosts(/*steps=*/200);
  Process first = host(0, 1);
  Process second = host(1, 1);
  kill(RanksOf(second).at(0), SIGKILL);
  EXPECT_THAT(first.Wait(), FailsWith(0, "Restart 1 of 1."));
  EXPECT_THAT(second.Wait(), FailsWith(0, "Restart 1 of 1."));
  EXPECT_EQ(Metrics("out").size(), 200);
}

TEST_F(LaunchTest, AHostThatIsStartedTwiceHarmsNoJobAndTakesOverOnceTheFirstHasEnded) {
  const auto host = TwoHosts(/*steps=*/1000000);
  Process first = host(0, 1);
  const Process second = host(1, 1);
  RanksOf(second);
  EXPECT_THAT(host(1, 0).Wait(), FailsWith(2, "has a rank 1 already"));
  Process again = host(1, 1);
  Await([&] { return absl::StrContains(again.ErrorsSoFar(), "Waiting for it to restart"); });
  EXPECT_EQ(first.ErrorsSoFar(), "");

  kill(second.pid(), SIGKILL);
  Await([&] { return std::filesystem::exists(folder() / "out/earlier-1"); });
  kill(first.pid(), SIGTERM);
  EXPECT_THAT(first.Wait(), FailsWith(75, "Restart 1 of 1."));
  EXPECT_EQ(again.Wait().status, 75);
}

TEST_F(LaunchTest, AHostThatWaitsForTheOthersObeysASignalToStop) {
  for (const int index : {0, 1}) {
    Process alone = TwoHosts(/*steps=*/1)(index, 0);
    Await([&] { return !alone.Children().empty(); });
    kill(alone.pid(), SIGTERM);
    EXPECT_THAT(alone.Wait(), FailsWith(75, "before all ranks had joined"));
  }
}

TEST_F(LaunchTest, AHostThatRestartsEndsNoJobThatItWasNotPartOf) {
  const auto host = TwoHosts(/*steps=*/1000000);
  Process first = host(0, 1);
  const Process second = host(1, 1);
  RanksOf(second);
  const Process reference = host(1, 1);
  const auto await_waits = [&](size_t count) {
    Await([&] {
      const Texts between = absl::StrSplit(reference.ErrorsSoFar(), "Waiting for it");
      return between.size() > count || !first.ErrorsSoFar().empty();
    });
  };
  await_waits(1);
  kill(RanksOf(reference).at(0), SIGKILL);
  await_waits(2);
  EXPECT_THAT(reference.ErrorsSoFar(), HasSubstr("Restart 1 of 1."));
  EXPECT_EQ(first.ErrorsSoFar(), "");
  kill(first.pid(), SIGTERM);
  EXPECT_EQ(first.Wait().status, 75);
}

TEST_F(LaunchTest, AJobThatIsSuspendedForLongerThanItsTimeoutGoesOn) {
  Process launcher(Command({kTiny, "--set=steps: 100000000 parallelism { timeout_seconds: 8 }",
                            "--ranks=2", "--out=out"}),
                   folder());
  const std::vector<pid_t> ranks = RanksOf(launcher);
  // The first is suspended while it waits for the second, and wakes up before that one.
  for (const auto& [rank, signal, seconds] :
       {std::tuple(1, SIGSTOP, 1), {0, SIGSTOP, 9}, {0, SIGCONT, 1}, {1, SIGCONT, 0}}) {
    kill(ranks.at(rank), signal);
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
  kill(launcher.pid(), SIGTERM);
  EXPECT_EQ(launcher.Wait().status, 75);
}

TEST_F(LaunchTest, AStuckRankIsReportedOnceAndSigquitShowsWhereTheOthersWait) {
  Process launcher(Command({kTiny, "--set=steps: 100000000 parallelism { timeout_seconds: 8 }",
                            "--ranks=3", "--out=out"}),
                   folder());
  const std::vector<pid_t> ranks = RanksOf(launcher);
  kill(ranks.at(2), SIGSTOP);
  std::this_thread::sleep_for(std::chrono::seconds(2));
  kill(launcher.pid(), SIGQUIT);
  const Outcome outcome = launcher.Wait();
  EXPECT_THAT(outcome, FailsWith(1, "Rank 1's latest collectives:\n  "));
  EXPECT_THAT(outcome.err, testing::ContainsRegex("WAITING  [^\n]*call [0-9]+, of shape"));
  EXPECT_THAT(outcome.err, testing::ContainsRegex("in (forward|backward) 0.0 > (model|lm_head)"));
  EXPECT_THAT(outcome.err, testing::ContainsRegex("failed: timed out after 8 s waiting for rank"));
  EXPECT_EQ(outcome.err.find("failed:"), outcome.err.rfind("failed:")) << outcome.err;
}

TEST_F(LaunchTest, ADataFileThatShrinksIsNamedAndNotRetried) {
  Write("text.txt", std::string(1 << 20, 'a'));
  Process launcher(Command({kTiny, "--set=steps: 100000000 data { files: 'text.txt' }", "--ranks=2",
                            "--out=out", "--max_restarts=3"}),
                   folder());
  RanksOf(launcher);
  std::filesystem::resize_file(folder() / "text.txt", 0);
  const Outcome outcome = launcher.Wait();
  EXPECT_THAT(outcome, FailsWith(2, "text.txt has changed since the run began"));
  EXPECT_THAT(outcome.err, testing::Not(HasSubstr("Restart")));
}

}  // namespace
}  // namespace tessera
