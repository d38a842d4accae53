// Seeded faults in every phase of a job: it must end, leave no process, and after a restart reach
// the very state of an unbroken run.
#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/rng.h"
#include "tests/support/soak.h"
#include "tests/support/trainer_fixture.h"
#include "tests/support/two_hosts.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using Texts = std::vector<std::string>;

constexpr std::array kHarms = {"kill", "stop", "partition"};
constexpr std::array kPhases = {"start", "forward", "backward", "optimizer", "save"};
constexpr int kRanks = 4;
constexpr const char* kRun =
    "--set=model { llama { dim: 16 layers: 2 heads: 4 dropout: 0.1 moe { experts: 4 } } } "
    "data { sequence_length: 8 micro_batch_size: 2 validation_files: 'held.txt' } steps: 8 "
    "checkpoint { every_steps: 1 keep_last: 1 }";

// Each 15 seeds in a row have every harm in every phase.
struct Fault {
  explicit Fault(int seed)
      : harm(kHarms[seed % kHarms.size()]), phase(kPhases[seed % kPhases.size()]) {
    Rng rng(seed);
    hosts = harm == "partition" || rng.OneIn(2) ? 2 : 1;
    rank = rng.OneOf<int>({0, 1, 2, 3});
    hits_launcher = harm == "kill" && rng.OneIn(4);
    steps_before = rng.OneOf<int>({0, 1, 2, 3});
    count = phase == "start" ? rng.OneOf<int>({0, 2, 5, 10, 20, 50, 100})
                             : rng.OneOf<int>({1, 2, 3, 5, 8, 13});
    if (phase.ends_with("ward")) count *= rng.OneOf<int>({1, 7, 19});
    layout = rng.Any({"data { name: FSDP }", "data { name: DDP }",
                      "data { name: HSDP num_replicas: 2 }", "tensor { degree: 2 }",
                      "tensor { degree: 2 enable_async: true } context { degree: 2 }",
                      "pipeline { degree: 2 }", "pipeline { degree: 2 } tensor { degree: 2 }",
                      "expert { degree: 4 }"});
    config = absl::StrCat("parallelism { ", layout,
                          "} checkpoint { background: ", rng.Any({"true", "false"}), "}");
  }

  std::string harm;
  std::string phase;
  int hosts;
  int rank;
  bool hits_launcher;
  int steps_before;
  int count;
  std::string layout;
  std::string config;
};

// The deadline only keeps a hang from taking the other cases with it.
bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(3);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

class ChaosTest : public TrainerFixture, public testing::WithParamInterface<int> {
 protected:
  ChaosTest() { Write("held.txt", std::string(100, 'a')); }

  void Start(int host, const std::string& out, bool with_fault) {
    Texts command = Command(
        {kRun, "--set=" + fault_.config,
         absl::StrCat("--set=parallelism { timeout_seconds: ", out == "out" ? 4 : 120, " }"),
         absl::StrCat("--ranks=", kRanks / fault_.hosts), "--out=" + out, "--max_restarts=20"},
        "tests/e2e/chaos_trainer");
    if (network_) {
      command.insert(command.end(),
                     {"--hosts=2", absl::StrCat("--host_index=", host),
                      absl::StrCat("--rendezvous=", TwoHosts::kFirstAddress, ":29500")});
      command = network_->On(host, command);
    }
    Texts environment;
    if (with_fault) {
      environment.push_back(absl::StrCat("FAULT=", fault_.rank % (kRanks / fault_.hosts), " ",
                                         fault_.phase, " ", fault_.steps_before, " ",
                                         fault_.count));
    }
    launchers_[host] = std::make_unique<Process>(command, folder(), environment);
  }

  std::string Errors() const {
    std::string errors;
    for (const auto& [host, launcher] : launchers_)
      absl::StrAppend(&errors, "Host ", host, ":\n", launcher->ErrorsSoFar());
    return errors;
  }

  void Finish() {
    ASSERT_TRUE(Eventually([&] {
      return std::ranges::all_of(launchers_,
                                 [](const auto& entry) { return entry.second->HasEnded(); });
    })) << Errors();
    const std::string errors = Errors();
    for (const auto& [host, launcher] : launchers_) ASSERT_EQ(launcher->Wait().status, 0) << errors;
  }

  bool AnyProcessIsLeft() const {
    return std::ranges::any_of(fs::directory_iterator("/proc"), [&](const auto& process) {
      std::error_code ended;
      return fs::equivalent(process.path() / "cwd", folder(), ended);
    });
  }

  std::map<std::string, std::string> FinalState(const std::string& out) const {
    std::map<std::string, std::string> files;
    for (const auto& file : fs::directory_iterator(folder() / out / "checkpoints/ep0-ba8")) {
      if (file.path().extension() == ".safetensors") files[file.path().filename()] = ReadText(file);
    }
    return files;
  }

  void Harm(pid_t victim, int host) {
    if (fault_.hits_launcher) {
      kill(launchers_[host]->pid(), SIGKILL);
      launchers_[host]->Wait();
      // A rank that stopped right after its fork has not yet asked to die with its launcher.
      if (fault_.phase == "start" && fault_.count == 0) kill(victim, SIGCONT);
      ASSERT_TRUE(Eventually([&] { return fault_.hosts == 2 || !AnyProcessIsLeft(); }));
      Start(host, "out", /*with_fault=*/false);
      return;
    }
    if (fault_.harm == "kill") kill(victim, SIGKILL);
    if (fault_.harm == "partition") {
      ASSERT_TRUE(network_->SetCable(/*is_whole=*/false));
      kill(victim, SIGCONT);
    }
    ASSERT_TRUE(Eventually([&] {
      return std::ranges::all_of(launchers_, [&](const auto& entry) {
        // At the start, the other host may simply go on waiting.
        return absl::StrContains(entry.second->ErrorsSoFar(), "Restart 1 ") ||
               (entry.first != host && fault_.phase == "start");
      });
    })) << Errors();
    if (fault_.harm == "partition") ASSERT_TRUE(network_->SetCable(/*is_whole=*/true));
  }

  // What the job must say of the rank that was harmed.
  std::string Blame() const {
    const int rank = fault_.rank;
    if (fault_.harm == "kill") return absl::StrCat("Rank ", rank, " was ended by signal 9");
    std::string silent_store =
        "rank 0 has ended, is stopped or is cut off|could not reach the store|No answer came from "
        "the store";
    // The second host may still be waiting when the cable is mended.
    if (fault_.harm == "partition" && fault_.phase == "start") {
      return silent_store + "|Ranks 2, 3: no answer|Missing: [23]";
    }
    if (fault_.harm == "partition" || (fault_.hosts == 2 && rank == 0)) return silent_store;
    return absl::StrCat("Ranks? [0-9, ]*", rank, "[0-9, ]*: no answer|Missing: [0-9, ]*", rank,
                        "|Rank ", rank, " has been stopped");
  }

  const Fault fault_{GetParam()};
  const std::unique_ptr<TwoHosts> network_ = fault_.hosts == 2 ? TwoHosts::Create() : nullptr;
  std::map<int, std::unique_ptr<Process>> launchers_;  // By host.
};

TEST_P(ChaosTest, TheJobEndsSaysWhoAndResumesToTheSameBits) {
  std::cout << fault_.harm << (fault_.hits_launcher ? " the launcher of" : "") << " rank "
            << fault_.rank << " in " << fault_.phase << " at " << fault_.count << " on "
            << fault_.hosts << " hosts, " << fault_.config << "\n";
  if (fault_.hosts == 2 && !network_)
    GTEST_SKIP() << "It needs ip, unshare, nsenter and user namespaces.";
  using Result = std::pair<std::vector<double>, std::map<std::string, std::string>>;
  static std::map<std::pair<int, std::string>, Result> unbroken;
  const std::pair key(fault_.hosts, fault_.layout);
  if (!unbroken.contains(key)) {
    for (int host = 0; host < fault_.hosts; ++host) Start(host, "unbroken", /*with_fault=*/false);
    ASSERT_NO_FATAL_FAILURE(Finish());
    unbroken[key] = {Column("unbroken", "loss"), FinalState("unbroken")};
  }

  const int host_of_victim = fault_.rank * fault_.hosts / kRanks;
  for (int host = 0; host < fault_.hosts; ++host) Start(host, "out", host == host_of_victim);
  pid_t victim = 0;
  ASSERT_TRUE(Eventually([&] {
    std::ifstream(folder() / "fault") >> victim;
    return victim > 0 &&
           absl::StrContains(ReadText(absl::StrCat("/proc/", victim, "/status")), "(stopped)");
  })) << Errors();
  ASSERT_NO_FATAL_FAILURE(Harm(victim, host_of_victim));
  ASSERT_NO_FATAL_FAILURE(Finish());

  std::cout << Errors();
  if (!fault_.hits_launcher) EXPECT_THAT(Errors(), testing::ContainsRegex(Blame()));
  EXPECT_FALSE(AnyProcessIsLeft());
  EXPECT_EQ(Column("out", "loss"), unbroken[key].first);
  EXPECT_EQ(FinalState("out").size(), kRanks);
  EXPECT_TRUE(FinalState("out") == unbroken[key].second);
}

INSTANTIATE_TEST_SUITE_P(Seeds, ChaosTest, testing::Range(0, Soaks() ? 200 : 15));

}  // namespace
}  // namespace tessera
