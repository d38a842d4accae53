// The platforms of a machine without a GPU.
#include <functional>

#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/platform.h"
#include "tests/support/soak.h"
#include "tests/support/strict_nccl.h"

namespace tessera {
namespace {

Platform Slow(Platform platform, int max_ranks) {
  platform.max_ranks = max_ranks;
  platform.max_ranks_in_sweep = Soaks() ? max_ranks : 3;
  platform.is_slow = true;
  return platform;
}

Platform Drawing(int options, int meshes, Platform platform) {
  platform.option_draws = options;
  platform.mesh_draws = meshes;
  return platform;
}

void RunOnStrictNccl(int ranks, std::chrono::milliseconds timeout, const RankBody& body) {
  StrictNccl nccl;
  RunOnRanks(ranks, {.timeout = timeout}, body, /*host_of=*/nullptr,
             {fake_gpu::Device(), std::bind_front(&StrictNccl::Connect, &nccl)});
  EXPECT_EQ(nccl.BrokenRules(), "");
}

}  // namespace

std::vector<Platform> Platforms() {
  // "Checked" runs the larger layouts over the same backend.
  Platform unchecked = Platform::OfThreads("SharedMemory", {.backend = BackendKind::kSharedMemory});
  unchecked.max_ranks_in_sweep = Soaks() ? 16 : 4;
  return {
      Drawing(40, 12, unchecked),
      Drawing(
          120, 36,
          Platform::OfThreads("Checked", {.backend = BackendKind::kSharedMemory, .checked = true})),
      Slow(Platform::OfThreads("Gloo", {.backend = BackendKind::kGloo}), Soaks() ? 16 : 5),
      Slow(Platform::OfThreads("SparseGloo", {.backend = BackendKind::kGloo, .max_mesh_ranks = 1}),
           Soaks() ? 16 : 5),
      {.name = "FakeGpuNccl",
       .run = RunOnStrictNccl,
       .max_ranks_in_sweep = Soaks() ? 16 : 4,
       .is_slow = true,
       .runs_fast_path = true,
       .is_fake = true,
       .option_draws = 24,
       .mesh_draws = 8,
       .forbid_waits = fake_gpu::ForbidWaits},
      Slow(Platform::OfThreads("FakeGpuThroughHost", {}, {fake_gpu::Device()}), /*max_ranks=*/5),
      Slow(Platform::OfThreads("FakeGpuCheckedGloo",
                               {.backend = BackendKind::kGloo, .checked = true},
                               {fake_gpu::Device()}),
           /*max_ranks=*/5),
  };
}

}  // namespace tessera
