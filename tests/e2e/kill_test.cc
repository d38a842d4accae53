// Kills in the middle of saving, and files that cannot be written.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/support/soak.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using std::chrono::microseconds;
using testing::HasSubstr;
using testing::Not;

class KillTest : public TrainerFixture {
 protected:
  // With a file of its own, a run has nothing to validate on.
  KillTest() { Write("a.txt", ReadText(Runfile("configs/fsdp.textproto"))); }

  // Its steps are short beside its saves.
  static std::vector<std::string> Flags(const std::string& out, int64_t steps, int variant) {
    return {"--ranks=2", "--out=" + out,
            absl::StrCat(
                "--set=model { llama { dim: 128 layers: 2 dropout: 0.1 } } data { sequence_length: "
                "4 global_batch_size: 2 files: 'a.txt' } steps: ",
                steps, " checkpoint { every_steps: 1 keep_last: 1 background: ",
                variant % 2 == 0 ? "true" : "false",
                " } parallelism { fsdp { sharded_ckpt_prefix_dir: '{batch}' state_dict_type: '",
                variant % 4 < 2 ? "sharded" : "full", "' } }")};
  }

  // The step of the newest checkpoint that is complete, or that is partial.
  int Newest(bool partial = false) const {
    int newest = 0;
    for (const std::string& name : CheckpointsOf("out")) {
      if (name.starts_with("trial-")) continue;
      if (name.ends_with(".partial") == partial) newest = std::max(newest, std::stoi(name));
    }
    return newest;
  }

  void ExpectItEndsAsIfUnbroken() const {
    const int steps = Newest() + 2;
    for (const char* const out : {"out", "whole"}) {
      std::vector<std::string> flags = Flags(out, steps, 0);
      flags.emplace_back("--set=checkpoint { every_steps: 0 }");
      ASSERT_THAT(Trainer(flags), Succeeds());
    }
    EXPECT_EQ(Column("out", "step"), Column("whole", "step"));
    EXPECT_EQ(Column("out", "loss"), Column("whole", "loss"));
    for (const char* const file : {"rank-00000.safetensors", "rank-00001.safetensors"}) {
      const std::string path = absl::StrCat("checkpoints/", steps, "/", file);
      EXPECT_TRUE(ReadText(folder() / "out" / path) == ReadText(folder() / "whole" / path));
    }
    EXPECT_THAT(CheckpointsOf("out"), testing::ElementsAre(absl::StrCat(steps)));
  }
};

TEST_F(KillTest, KillsLoseNoCheckpointAndChangeNoBit) {
  std::mt19937 random(std::random_device{}());
  int interrupted = 0;
  const int kills = Soaks() ? 100 : 30;
  for (int round = 0; round < kills; ++round) {
    const int before = Newest();
    const bool left_over = Newest(/*partial=*/true) > 0;
    Process process(Command(Flags("out", 1'000'000, round)), folder());
    // The first save shows how long one takes here, and the kill falls anywhere in the next ones.
    const auto wait_until = [&](const auto& condition) {
      while (!process.HasEnded() && !condition()) std::this_thread::sleep_for(microseconds(100));
      return std::chrono::steady_clock::now();
    };
    const auto first = wait_until([&] {
      return Newest() > before || (!left_over && round % 3 == 0 && Newest(/*partial=*/true) > 0);
    });
    const int seen = Newest();
    if (seen > before) {
      const auto period = wait_until([&] { return Newest() > seen; }) - first;
      std::this_thread::sleep_for(period * std::uniform_real_distribution<>()(random));
    }
    const int complete = Newest();
    kill(process.pid(), SIGKILL);
    const Outcome outcome = process.Wait();
    ASSERT_EQ(outcome.status, -SIGKILL) << outcome.err;
    ASSERT_THAT(outcome.out, Not(HasSubstr("Passed over")));
    ASSERT_THAT(outcome.out,
                HasSubstr(before > 0 ? absl::StrCat("after step ", before, "\n") : "initial"));
    // The ranks die with their launcher, and the first holds the lock until it has.
    const int lock = open((folder() / "out/checkpoints/.lock").c_str(), O_RDWR);
    ASSERT_EQ(flock(lock, LOCK_EX), 0);
    close(lock);
    ASSERT_GE(Newest(), complete);
    if (Newest(/*partial=*/true) > 0) ++interrupted;
  }
  std::cout << interrupted << " of the kills left a partial folder.\n";
  EXPECT_GT(interrupted, kills / 10);
  ExpectItEndsAsIfUnbroken();
}

TEST_F(KillTest, ALimitOnFileSizeIsFoundBeforeTheFirstStep) {
  ASSERT_THAT(Trainer(Flags("out", 2, 0)), Succeeds());
  for (int variant = 0; variant < 4; ++variant) {
    std::vector<std::string> command = Command(Flags("out", 1'000'000, variant));
    command.insert(command.begin(), {"/bin/sh", "-c", R"(ulimit -f 1000; exec "$0" "$@")"});
    EXPECT_THAT(Process(command, folder()).Wait(), FailsWith(2, "File too large"));
    EXPECT_EQ(Metrics("out").size(), 2);
    EXPECT_THAT(CheckpointsOf("out"), testing::ElementsAre("2"));
  }
  ExpectItEndsAsIfUnbroken();
}

}  // namespace
}  // namespace tessera
