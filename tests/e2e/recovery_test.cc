// A run with default checkpoint settings takes one seeded fault after another. None may lose more
// than the steps since the last save, and in the end it has the weights of an unbroken run.
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/soak.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

double IntervalSeconds() { return Soaks() ? 1 : 0.25; }

struct Fault {
  std::string name;
  std::function<void(const Process&)> strike;
  bool can_save = true;  // If so, no step may be lost.
  std::string said;      // In the error.
  std::string set;       // For the start that takes the fault, if that is what causes it.
};

class RecoveryTest : public TrainerFixture, public testing::WithParamInterface<int> {
 protected:
  RecoveryTest() : random_(GetParam()) {
    for (int i = 0; i < 30'000; ++i) text_ += static_cast<char>('a' + random_() % 7);
    fs::create_directories(folder() / "disk");
    has_disk_ = MountOwnDisk(folder() / "disk", "size=64m");
    Repair();
  }
  ~RecoveryTest() override { umount2((folder() / "disk").c_str(), MNT_DETACH); }

  static std::vector<std::string> Toy(const std::string& out, const std::string& set) {
    const std::vector<std::string> layouts = {
        "", "", "parallelism { tensor { degree: 2 } }",
        "parallelism { pipeline { degree: 2 } checked: true }"};
    const size_t layout = GetParam() % layouts.size();
    return Command({"--out=" + out, layout == 1 ? "--ranks=1" : "--ranks=2",
                    absl::StrCat("--set=checkpoint { every_seconds: ", IntervalSeconds(), " } ",
                                 layouts[layout], R"(
                        model { custom { [type.googleapis.com/toy.FlakyLlama] {
                          nan_while: "nan" nan_once: "one-nan" } } }
                        data { files: "a.txt" sequence_length: 16 global_batch_size: 2 }
                        steps: 100000000)"),
                    "--set=" + set},
                   "tests/e2e/toy_trainer");
  }

  void Repair() const {
    if (ReadText(folder() / "a.txt") != text_) Write("a.txt", text_);
    fs::remove(folder() / "nan");
    fs::remove(folder() / "disk/filler");
  }

  std::vector<Fault> Faults() {
    const auto send = [](int signal) {
      return [signal](const Process& process) { kill(process.pid(), signal); };
    };
    const auto remove_and_stop = [this](const std::string& part) {
      return [this, part](const Process& process) {
        for (const fs::path& file : fs::directory_iterator(folder() / "disk/out")) {
          if (absl::StrContains(file.filename().string(), part)) fs::remove(file);
        }
        kill(process.pid(), SIGTERM);
      };
    };
    std::vector<Fault> faults = {
        {"SIGTERM", send(SIGTERM), true, "by a signal"},
        {"SIGHUP", send(SIGHUP), true, "by a signal"},
        {"SIGINT", send(SIGINT), true, "by a signal"},
        {"SIGKILL", send(SIGKILL), false},
        {"a killed rank", [](const Process& process) { kill(process.Children().back(), SIGKILL); },
         false},
        {"deleted data", [this](const Process&) { fs::remove(folder() / "a.txt"); }, true, "a.txt"},
        {"shortened data", [this](const Process&) { fs::resize_file(folder() / "a.txt", 999); },
         true, "a.txt"},
        {"edited data",
         [this](const Process&) {
           std::fstream(folder() / "a.txt").seekp(static_cast<int>(random_() % 30'000)) << 'z';
         },
         true, "a.txt"},
        {"deleted events", remove_and_stop("tfevents"), true, "by a signal"},
        {"deleted logs", remove_and_stop(".log"), true, "by a signal"},
        {"one loss that is no number", [this](const Process&) { Write("one-nan", ""); }, true,
         "Stopped at step"},
        // These look like broken weights, so the restart goes back one checkpoint.
        {"only such losses", [this](const Process&) { Write("nan", ""); }, false,
         "Stopped at step"},
        {"a rate that breaks the weights", nullptr, false, "are broken",
         "optimizer { learning_rate: 1e30 }"},
        {"a limit on file size",
         [](const Process& process) {
           const rlimit limit{100'000, 100'000};
           for (const pid_t rank : process.Children()) prlimit(rank, RLIMIT_FSIZE, &limit, nullptr);
         },
         false, "File too large"}};
    if (!has_disk_) return faults;
    const auto fill = [this](const Process& process) {
      std::ofstream filler(folder() / "disk/filler");
      // The trainer makes what room it can, and the other writer takes that too.
      for (const std::string block(4096, 'x'); !process.HasEnded(); filler.clear()) {
        if (!(filler << block).flush()) std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    };
    faults.push_back({"a full disk", fill, false, "No space left"});
    return faults;
  }

  int64_t NewestCheckpoint(bool may_be_set_aside = false) const {
    int64_t newest = 0;
    for (const std::string& name : CheckpointsOf("disk/out")) {
      if (name.ends_with(".partial") || name.ends_with("explosion") ||
          (name.ends_with(".diverged") && !may_be_set_aside))
        continue;
      newest = std::max<int64_t>(newest, std::stoll(name.substr(name.find("ba") + 2)));
    }
    return newest;
  }

  // The seconds of each recorded step after `step`.
  std::vector<double> StepsAfter(int64_t step) const {
    std::vector<double> seconds;
    for (const std::string_view text :
         absl::StrSplit(ReadText(folder() / "disk/out/metrics.jsonl"), '\n')) {
      const auto line = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
      if (line.is_object() && line["step"] > step) seconds.push_back(line["step_seconds"]);
    }
    return seconds;
  }

  void Take(const Fault& fault) {
    const int64_t before = NewestCheckpoint();
    Process process(Toy("disk/out", fault.set), folder());
    int64_t saved = before;
    if (fault.strike) {
      for (; !process.HasEnded() && saved == before; saved = NewestCheckpoint()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
      std::this_thread::sleep_for(std::chrono::duration<double>(
          std::uniform_real_distribution<>(0, 1.5 * IntervalSeconds())(random_)));
      ASSERT_FALSE(process.HasEnded()) << process.ErrorsSoFar();
      saved = NewestCheckpoint();
      fault.strike(process);
    }
    const Outcome outcome = process.Wait();
    ASSERT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.err, HasSubstr(fault.said));
    EXPECT_THAT(outcome.out,
                HasSubstr(before > 0 ? absl::StrCat("after step ", before, "\n") : "initial"));
    EXPECT_GE(NewestCheckpoint(/*may_be_set_aside=*/!fault.can_save), saved);
    const std::vector<double> lost = StepsAfter(NewestCheckpoint());
    EXPECT_TRUE(lost.empty() || !fault.can_save) << outcome.err;
    const double intervals = std::accumulate(lost.begin(), lost.end(), 0.0) / IntervalSeconds();
    std::cout << fault.name << " lost " << lost.size() << " steps, or " << intervals
              << " intervals\n";
    // One interval, and the steps taken while the save after it was being written.
    if (Soaks()) EXPECT_LT(intervals, 1.5);
    Repair();
  }

  std::mt19937 random_;
  std::string text_;
  bool has_disk_ = false;
};

TEST_P(RecoveryTest, NoFaultLosesMoreThanAnIntervalOrChangesABit) {
  std::vector<Fault> faults = Faults();
  std::ranges::shuffle(faults, random_);
  // Weights that break at the very first step leave nothing to go back to.
  if (!faults.front().strike) std::swap(faults.front(), faults.back());
  for (const Fault& fault : faults) {
    SCOPED_TRACE(fault.name);
    ASSERT_NO_FATAL_FAILURE(Take(fault));
  }
  const std::string last = absl::StrCat(
      "steps: ", NewestCheckpoint() + 2,
      " parallelism { fsdp { sharded_ckpt_prefix_dir: 'end{batch}' state_dict_type: 'full' } }");
  const fs::path state =
      absl::StrCat("checkpoints/end", NewestCheckpoint() + 2, "/state.safetensors");
  ASSERT_THAT(Process(Toy("disk/out", last), folder()).Wait(), Succeeds());
  ASSERT_THAT(Process(Toy("whole", last), folder()).Wait(), Succeeds());
  ASSERT_TRUE(fs::exists(folder() / "whole" / state));
  EXPECT_TRUE(ReadText(folder() / "disk/out" / state) == ReadText(folder() / "whole" / state));
  EXPECT_THAT(CheckpointsOf("disk/out"), testing::Each(testing::Not(HasSubstr(".partial"))));
}

INSTANTIATE_TEST_SUITE_P(Seeds, RecoveryTest, testing::Range(0, Soaks() ? 14 : 1));

}  // namespace
}  // namespace tessera
