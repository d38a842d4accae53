// The conformance suite and the sweeps on GPUs.
//
//   gpu_tests --gpus=N [--ranks=M] [--rehearse] [GoogleTest's flags]
//
// With one GPU, ranks are threads that share it through the host, and a group of one goes through
// NCCL. With more, each GPU has a process that runs every test, and groups use NCCL. With --ranks,
// so many such processes share the GPUs, and NCCL talks through the loopback. --rehearse does the
// same with CPUs and Gloo.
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
#include "base/process.h"
#include "parallel/cuda/nccl.h"
#include "parallel/cuda/runtime.h"
#include "parallel/launcher.h"
#include "tests/gpu/forbid_waits.h"
#include "tests/support/platform.h"

namespace tessera {
namespace {

constexpr int kSkipped = 77;

std::vector<Platform>& Chosen() {
  static auto* const platforms = new std::vector<Platform>;
  return *platforms;
}

struct Arguments {
  int gpus = 0;
  int ranks = 0;
  bool rehearse = false;
  std::vector<char*> rest;
};

int RunTests(Arguments arguments) {
  auto count = static_cast<int>(arguments.rest.size());
  arguments.rest.push_back(nullptr);
  PinGpuArithmetic(/*deterministic=*/false);
  testing::InitGoogleTest(&count, arguments.rest.data());
  return RUN_ALL_TESTS();
}

int RunOnOneGpu(const Arguments& arguments) {
  const DeviceKind device = arguments.rehearse ? DeviceKind::kCpu : DeviceKind::kCuda;
  Chosen().push_back(
      Platform::OfThreads("SharedGloo", {.backend = BackendKind::kGloo, .device = device}));
  Chosen().push_back(Platform::OfThreads("SharedChecked", {.checked = true, .device = device}));
  Chosen().back().is_slow = true;
  Chosen().back().max_ranks = 5;
  if (!arguments.rehearse) {
    Chosen().push_back(
        Platform::OfThreads("LoneNccl", {.device = device}, {.connect = cuda::ConnectNccl}));
    Chosen().back().max_ranks = 1;
    Chosen().back().forbid_waits = ForbidGpuWaits;
    Chosen().push_back(Platform::OfThreads("Lone", {.device = device}));
    Chosen().back().max_ranks = 1;
    Chosen().back().runs_fast_path = true;
    Chosen().back().forbid_waits = ForbidGpuWaits;
  }
  return RunTests(arguments);
}

// One of several processes. A test's job takes the first few, while the others wait.
int RunInStep(const Arguments& arguments, const Rendezvous& place) {
  at::set_num_threads(1);
  if (arguments.ranks > arguments.gpus) {
    setenv("NCCL_HOSTID", absl::StrCat("rank-", place.rank).c_str(), /*replace=*/1);
    setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
    setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
  }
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
                      .max_ranks = arguments.ranks,
                      .min_ranks_in_sweep = arguments.ranks / 2 + 1,
                      .shares_memory = false,
                      .runs_fast_path = !arguments.rehearse,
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
    const auto reads = [text = std::string_view(word)](std::string_view flag, int& number) {
      return text.starts_with(flag) && absl::SimpleAtoi(text.substr(flag.size()), &number);
    };
    if (std::string_view(word) == "--rehearse") {
      arguments.rehearse = true;
    } else if (!reads("--gpus=", arguments.gpus) && !reads("--ranks=", arguments.ranks)) {
      arguments.rest.push_back(word);
    }
  }
  if (arguments.ranks == 0) arguments.ranks = arguments.gpus;
  if (arguments.gpus < 1 || arguments.ranks < arguments.gpus) {
    std::cerr << "Usage: gpu_tests --gpus=N [--ranks=M] [--rehearse]\n";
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
  if (arguments.ranks == 1) return RunOnOneGpu(arguments);
  const LaunchResult result =
      LaunchLocalRanks(arguments.ranks, std::bind_front(RunInStep, arguments));
  std::cout << result.failure << '\n';
  return result.exit_status;
}

}  // namespace

std::vector<Platform> Platforms() { return Chosen(); }

}  // namespace tessera

int main(int argc, char** argv) { return tessera::Main({argv, static_cast<size_t>(argc)}); }
