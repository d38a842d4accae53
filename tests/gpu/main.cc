// The conformance suite and the sweeps on GPUs.
//
//   gpu_tests --gpus=N [--rehearse] [GoogleTest's flags]
//
// With one GPU, ranks are threads that share it through the host, and a group of one goes through
// NCCL. With more, each GPU has a process that runs every test, and groups use NCCL. --rehearse
// does the same with CPUs and Gloo.
//
// With too few GPUs the exit status is 77, for skipped, or 1 if TESSERA_REQUIRE_GPUS is N or more.
#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <span>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "parallel/cuda/nccl.h"
#include "parallel/cuda/runtime.h"
#include "parallel/launcher.h"
#include "tests/gpu/forbid_waits.h"
#include "tests/platform.h"

namespace tessera {
namespace {

constexpr int kSkipped = 77;

std::vector<Platform>& Chosen() {
  static auto* const platforms = new std::vector<Platform>;
  return *platforms;
}

struct Arguments {
  int gpus = 0;
  bool rehearse = false;
  std::vector<char*> rest;
};

int RunTests(Arguments arguments) {
  auto count = static_cast<int>(arguments.rest.size());
  arguments.rest.push_back(nullptr);
  testing::InitGoogleTest(&count, arguments.rest.data());
  return RUN_ALL_TESTS();
}

int RunOnOneGpu(const Arguments& arguments) {
  const DeviceKind device = arguments.rehearse ? DeviceKind::kCpu : DeviceKind::kCuda;
  Chosen().push_back(
      Platform::OfThreads("SharedGloo", {.backend = BackendKind::kGloo, .device = device}));
  Chosen().push_back(Platform::OfThreads("SharedChecked", {.checked = true, .device = device}));
  Chosen().back().is_slow = true;
  Chosen().back().most_ranks = 5;
  if (!arguments.rehearse) {
    Chosen().push_back(
        Platform::OfThreads("LoneNccl", {.device = device}, {.connect = cuda::ConnectNccl}));
    Chosen().back().most_ranks = 1;
    Chosen().back().forbid_waits = ForbidGpuWaits;
  }
  return RunTests(arguments);
}

// One of several processes. A test's job takes the first few, while the others wait.
int RunInStep(const Arguments& arguments, const Rendezvous& place) {
  at::set_num_threads(1);
  World all = World::Join(place).value();
  const auto store = place.Connect(kTestTimeout).value();
  int jobs = 0;
  const auto run = [&](int ranks, std::chrono::milliseconds timeout, const RankBody& body) {
    const auto keys = c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("job ", ++jobs), store);
    const WorldOptions options =
        arguments.rehearse
            ? WorldOptions{.backend = BackendKind::kGloo, .timeout = timeout}
            : WorldOptions{
                  .backend = BackendKind::kNccl, .timeout = timeout, .device = DeviceKind::kCuda};
    if (place.rank < ranks) RunAsRank(keys, place.rank, ranks, options, body);
    all.Everyone().Barrier();
  };
  Chosen().push_back({.name = arguments.rehearse ? "Processes" : "Nccl",
                      .run = run,
                      .most_ranks = arguments.gpus,
                      .fewest_ranks_in_sweep = arguments.gpus / 2 + 1,
                      .shares_memory = false,
                      .forbid_waits = arguments.rehearse ? nullptr : ForbidGpuWaits});
  if (place.rank > 0) {
    GTEST_FLAG_SET(brief, true);
    GTEST_FLAG_SET(output, "");
  }
  const int status = RunTests(arguments);
  all.Leave();
  return status;
}

// In a child, so that this process can still fork.
int CountGpus() {
  const LaunchResult child = LaunchLocalRanks(
      1, [](const Rendezvous&) { return static_cast<int>(cuda::Probe().gpus.size()); });
  return child.rank_exited ? child.exit_status : 0;
}

int Main(std::span<char*> words) {
  Arguments arguments;
  for (char* const& word : words) {
    std::string_view text = word;
    if (text == "--rehearse") {
      arguments.rehearse = true;
    } else if (!absl::ConsumePrefix(&text, "--gpus=") || !absl::SimpleAtoi(text, &arguments.gpus)) {
      arguments.rest.push_back(word);
    }
  }
  if (arguments.gpus < 1) {
    std::cerr << "Usage: gpu_tests --gpus=N [--rehearse]\n";
    return 2;
  }
  if (const int found = arguments.rehearse ? arguments.gpus : CountGpus(); found < arguments.gpus) {
    const char* const demand = std::getenv("TESSERA_REQUIRE_GPUS");
    int required = 0;
    const bool fails =
        demand != nullptr && (!absl::SimpleAtoi(demand, &required) || required >= arguments.gpus);
    std::cout << (fails ? "FAILED" : "SKIPPED") << ": these tests need " << arguments.gpus
              << " of the " << found << " GPUs that this build sees.\n";
    return fails ? 1 : kSkipped;
  }
  if (arguments.gpus == 1) return RunOnOneGpu(arguments);
  const LaunchResult result =
      LaunchLocalRanks(arguments.gpus, std::bind_front(RunInStep, arguments));
  std::cout << result.failure << '\n';
  return result.exit_status;
}

}  // namespace

std::vector<Platform> Platforms() { return Chosen(); }

}  // namespace tessera

int main(int argc, char** argv) { return tessera::Main({argv, static_cast<size_t>(argc)}); }
