#include "parallel/launcher.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "parallel/world.h"

namespace tessera {
namespace {

using ::testing::HasSubstr;

bool HasChildren() { return waitpid(-1, nullptr, WNOHANG) != -1; }

// Succeeds if the ranks' values, `unit` and twice that, sum to three times it.
int RunSummingJob(double unit) {
  return LaunchLocalRanks(2,
                          [unit](const Rendezvous& place) {
                            World world = World::Join(place).value();
                            const at::Tensor sum = at::full({}, unit * (place.rank + 1));
                            world.Everyone().AllReduce(sum);
                            world.Leave();
                            return sum.item<double>() == 3 * unit ? 0 : 1;
                          })
      .exit_status;
}

// All ranks join; then `victim` acts, and the others wait for ever.
LaunchResult RunUntil(int victim, int (*act)()) {
  return LaunchLocalRanks(4, [=](const Rendezvous& place) {
    World::Join(place)->Everyone().Barrier();
    if (place.rank == victim) return act();
    while (true) pause();
  });
}

TEST(Launcher, TwoJobsAtOnceDoNotCollide) {
  const pid_t other_job = fork();
  if (other_job == 0) _exit(RunSummingJob(10));
  EXPECT_EQ(RunSummingJob(1), 0);
  int status = -1;
  waitpid(other_job, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Launcher, NamesARankThatExitsAndStopsTheRest) {
  const LaunchResult result = RunUntil(3, [] { return 7; });
  EXPECT_EQ(result.exit_status, 7);
  EXPECT_EQ(result.failure, "Rank 3 exited with status 7.");
  EXPECT_FALSE(HasChildren());
}

TEST(Launcher, NamesARankThatIsKilled) {
  const LaunchResult result = RunUntil(1, [] { return raise(SIGKILL); });
  EXPECT_EQ(result.exit_status, 1);
  EXPECT_THAT(result.failure, HasSubstr("Rank 1 was ended by signal 9"));
  EXPECT_FALSE(HasChildren());
}

TEST(Launcher, NamesARankThatStaysSuspendedThoughNoneWaitsForIt) {
  const LaunchResult result = LaunchLocalRanks(
      2, [](const Rendezvous& place) { return place.rank == 1 ? raise(SIGSTOP) : 0; },
      {.max_suspended = std::chrono::milliseconds(500)});
  EXPECT_EQ(result.exit_status, 1);
  EXPECT_EQ(result.failure, "Rank 1 has been stopped by a signal for 0.5 s.");
  EXPECT_FALSE(HasChildren());
}

TEST(Launcher, ARankThatIsContinuedGoesOn) {
  const auto rank_main = [](const Rendezvous& /*place*/) {
    const pid_t rank = getpid();
    if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      while (usleep(200'000) == 0 && kill(rank, SIGCONT) == 0) {
      }
      _exit(0);
    }
    raise(SIGSTOP);
    sleep(3);
    return 7;
  };
  EXPECT_EQ(LaunchLocalRanks(1, rank_main, {.max_suspended = std::chrono::seconds(2)}).exit_status,
            7);
}

TEST(Launcher, CtrlCStopsEvenARankThatIgnoresSigterm) {
  const LaunchResult result = RunUntil(0, []() -> int {
    std::signal(SIGTERM, SIG_IGN);
    kill(getppid(), SIGINT);
    while (true) pause();
  });
  EXPECT_EQ(result.exit_status, 1);
  EXPECT_THAT(result.failure, HasSubstr("Interrupt"));
  EXPECT_FALSE(HasChildren());
}

TEST(Launcher, SharedMemoryNoticesAPeerProcessThatEndsWithoutAWord) {
  const LaunchResult result = LaunchLocalRanks(2, [](const Rendezvous& place) {
    World world = World::Join(place).value();
    world.Everyone().Barrier();
    if (place.rank == 1) _exit(0);
    try {
      world.Everyone().Barrier();
    } catch (const std::runtime_error& error) {
      return testing::Value(error.what(), HasSubstr("rank 1 has left")) ? 0 : 1;
    }
    return 1;
  });
  EXPECT_EQ(result.exit_status, 0);
}

TEST(LauncherTest, AFailureIsSeenThoughSigchldWasIgnored) {
  std::signal(SIGCHLD, SIG_IGN);
  EXPECT_EQ(LaunchLocalRanks(2, [](const Rendezvous& place) { return 7 * place.rank; }).exit_status,
            7);
  EXPECT_EQ(std::signal(SIGCHLD, SIG_DFL), SIG_IGN);
}

}  // namespace
}  // namespace tessera
