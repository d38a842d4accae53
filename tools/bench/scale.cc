// Measures what it takes a large job to join, make its groups and use their host side.
//
//   tools/bazel run //tools/bench:scale -- [RANKS]...
//
// This process serves the real store. The ranks are threads, in processes of 16, and count as being
// on hosts of 8. Their layout is HSDP with a pipeline of 4 and a tensor degree of 8.
#include <ATen/ATen.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/process.h"
#include "parallel/agree.h"
#include "parallel/world.h"
#include "trainer/data_parallel/options.h"
#include "trainer/job/model_groups.h"

namespace tessera {
namespace {

constexpr int kThreads = 16;
constexpr int kRanksPerHost = 8;

// In memory that all the processes share.
struct Tally {
  std::atomic<int> joined;
  std::atomic<int> connected;
  std::atomic<bool> may_end;
  std::atomic<int> most_descriptors;
};

int CountDescriptors(std::string_view kind = "") {
  std::error_code closed;
  return static_cast<int>(std::ranges::count_if(
      std::filesystem::directory_iterator("/proc/self/fd"), [&](const auto& entry) {
        return std::filesystem::read_symlink(entry, closed).string().starts_with(kind);
      }));
}

void WaitFor(const auto& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

// Makes the trainer's groups, and uses them as a GPU job's hosts do.
void Connect(World& world) {
  const Group everyone = world.Everyone(Channel::kHost);
  const Layout layout = Layout::Create({.data = DataParallelKind::kHsdp,
                                        .shard_degree = 8,
                                        .tensor_degree = 8,
                                        .pipeline_degree = 4},
                                       world.size(), world.num_hosts())
                            .value();
  const Group tensor = ModelGroupsOf(world, layout).tensor;
  const DataParallelGroups groups = DataParallelGroups::Of(world, layout);
  const Group saver = world.GroupOf("checkpoint", everyone.world_ranks(), Channel::kHost);
  for (const Group& group : {everyone, saver, tensor, groups.data, groups.pipeline}) {
    const at::Tensor one = at::ones({1}, at::kInt);
    group.AllReduce(one);
    TORCH_CHECK(one.item<int>() == group.size());
  }
  TORCH_CHECK(ScatterTexts(saver, GatherTexts(saver, std::to_string(world.rank()))) ==
              std::to_string(world.rank()));
}

// A process's descriptors are those of all its ranks, and so bound those of any one.
[[noreturn]] void RunRanks(int first, int ranks, int port, Tally& tally) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::atomic<int> connected = 0;
  for (int rank = first; rank < first + kThreads; ++rank) {
    std::thread([=, &tally, &connected] {
      const WorldOptions options;
      const Rendezvous place{rank, ranks, "127.0.0.1", port, /*launcher_serves_store=*/true};
      World world = World::Join(place.Connect(options.timeout).value(), rank, ranks, options,
                                Host{std::to_string(rank / kRanksPerHost), "", 1})
                        .value();
      ++tally.joined;
      Connect(world);
      ++connected;
      pause();
    }).detach();
  }
  WaitFor([&] { return connected == kThreads; });
  const int own = CountDescriptors();
  for (int most = 0; own > most && !tally.most_descriptors.compare_exchange_weak(most, own);) {
  }
  tally.connected += kThreads;
  WaitFor([&] { return tally.may_end.load(); });
  _exit(0);
}

void Report(int ranks) {
  TORCH_CHECK(ranks > 0 && ranks % 256 == 0, "The ranks must be a multiple of 256");
  Tally& tally = *std::construct_at(static_cast<Tally*>(
      mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)));
  const LoopbackListener listener = LoopbackListener::Open().value();
  const auto start = std::chrono::steady_clock::now();
  for (int first = 0; first < ranks; first += kThreads) {
    if (fork() == 0) RunRanks(first, ranks, listener.port, tally);
  }
  const auto store = listener.Serve(std::chrono::minutes(10));
  store->check({"is up"});
  const auto seconds_until = [&](const std::atomic<int>& count) {
    WaitFor([&] {
      TORCH_CHECK(waitpid(-1, nullptr, WNOHANG) == 0, "A rank has failed");
      return count == ranks;
    });
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const double joined = seconds_until(tally.joined);
  const double connected = seconds_until(tally.connected);
  absl::PrintF("| %d | %.1f | %.1f | %d | %d | %d |\n", ranks, joined, connected,
               store->getNumKeys(), CountDescriptors("socket:"), tally.most_descriptors.load());
  tally.may_end = true;
  while (wait(nullptr) > 0) {
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  // Or libtorch would ask the name server about each rank's socket, for its logs.
  setenv("RES_OPTIONS", "attempts:0", 1);
  tessera::DropGlooChatter();
  tessera::UseThreads(1);
  std::vector<std::string> sizes(argv + 1, argv + argc);
  if (sizes.empty()) sizes = {"256", "1024", "4096"};
  absl::PrintF(
      "| Ranks | Joined, s | Connected, s | Keys | The store's sockets | Most descriptors of 16 "
      "ranks together |\n| --- | --- | --- | --- | --- | --- |\n");
  // Each size has a process of its own, which has no thread when it forks.
  for (const std::string& size : sizes) {
    std::fflush(stdout);
    if (fork() == 0) {
      tessera::Report(std::stoi(size));
      std::fflush(stdout);
      _exit(0);
    }
    if (int status = 0; wait(&status) < 0 || status != 0) return 1;
  }
}
