// What the trainer says when it is asked for too much, or the machine has too little.
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::HasSubstr;
using Texts = std::vector<std::string>;

class LimitsTest : public TrainerFixture {
 protected:
  // Runs a shell script with mounts of its own, in which "$@" is the trainer.
  Outcome WithOwnMounts(const std::string& script, const Texts& arguments) const {
    Texts command = Command(arguments);
    command.insert(command.begin(),
                   {"/usr/bin/env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "unshare",
                    "--map-root-user", "--mount", "sh", "-ec", script, "-"});
    return Process(command, folder()).Wait();
  }

  bool CanMount() const { return WithOwnMounts("mount -t tmpfs none /dev/shm", {}).status == 0; }
};

TEST_F(LimitsTest, AbsurdSizesAreRefusedByName) {
  for (const auto& [argument, message] : std::vector<std::pair<std::string, std::string>>{
           {"--ranks=1000000", "--ranks"},
           {"--hosts=1000000", "--hosts"},
           {"--max_restarts=1000000", "--max_restarts"},
           {"--set=steps: 1000000000000", "steps is"},
           {"--set=model { llama { layers: 1000000000 } }", "model.llama.layers is"},
           {"--set=model { llama { dim: 1000000000 } }", "model.llama.dim is"},
           {"--set=model { llama { dim: 4000000 heads: 1000 } }", "model is too large"},
           {"--set=model { llama { moe { experts: 1000000 } } }", "moe.experts is"},
           {"--set=model { llama { layers: 10000 moe { experts: 4096 } } }", "experts in all"},
           {"--set=model { evoformer { blocks: 1000000000 } }", "model.evoformer.blocks is"},
           {"--set=data { global_batch_size: 1000000000 }", "data.global_batch_size is"},
           {"--set=data { global_batch_size: 16000000 sequence_length: 16000 }",
            "a step's samples take"},
           {"--set=data { sequence_length: 1000000000 }", "data.sequence_length is"},
           {"--set=parallelism { tensor { degree: 1000000000 } }", "tensor.degree is"},
           {"--set=parallelism { pipeline { degree: 2000000000 } context { degree: 2000000000 } }",
            "degree"},
           {"--set=parallelism { timeout_seconds: 1e30 }", "timeout_seconds is"},
       }) {
    EXPECT_THAT(Trainer({argument}), FailsWith(2, message)) << argument;
  }
  EXPECT_THAT(Trainer({"plan", "--ranks=1000000000"}), FailsWith(2, "--ranks"));
}

TEST_F(LimitsTest, RunningOutOfMemoryIsSaidOnceWithWhatHelps) {
  if (__has_feature(address_sanitizer)) GTEST_SKIP() << "Its shadow memory is beyond any limit.";
  // The first activations alone take 32 GiB a rank.
  Texts command =
      Command({"--ranks=2",
               "--set=model { llama { dim: 1024 layers: 1 } } data { global_batch_size: 131072 }"});
  command.insert(command.begin(), {"/bin/sh", "-c", R"(ulimit -v 8000000; exec "$@")", "-"});
  const Outcome outcome = Process(command, folder()).Wait();
  EXPECT_THAT(outcome, FailsWith(1, "Out of memory. A smaller data.micro_batch_size"));
  EXPECT_EQ(outcome.err.find("Out of memory"), outcome.err.rfind("Out of memory"));
}

TEST_F(LimitsTest, AFullDiskIsNamedAndTheRunResumesOnceThereIsRoom) {
  if (!CanMount()) GTEST_SKIP() << "It needs user namespaces.";
  const Texts run = {kTiny, "--set=steps: 30 checkpoint { every_steps: 1 }", "--ranks=2"};
  const Outcome outcome = WithOwnMounts(
      R"(mkdir small; mount -t tmpfs -o size=1m none small
         "$@" --out=small || echo "status $?"
         cp -r small large; "$@" --out=large; "$@" --out=unbroken)",
      run);
  EXPECT_THAT(outcome, FailsWith(0, "No space left on device"));
  EXPECT_THAT(outcome.out, HasSubstr("status 1"));
  EXPECT_THAT(outcome.out, HasSubstr("resumed from"));
  EXPECT_EQ(Column("large", "loss"), Column("unbroken", "loss"));
}

TEST_F(LimitsTest, ItTrainsWithLessOfDevShmThanAContainerHas) {
  if (!CanMount()) GTEST_SKIP() << "It needs user namespaces.";
  const Outcome outcome = WithOwnMounts(
      R"(mount -t tmpfs -o size=64k none /dev/shm; "$@"; ls /dev/shm >left)",
      {"--ranks=4", "--set=steps: 2 parallelism { tensor { degree: 2 enable_async: true } }"});
  EXPECT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, HasSubstr("shared memory"));
  EXPECT_EQ(ReadText(folder() / "left"), "");
}

}  // namespace
}  // namespace tessera
