#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <cstddef>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

// For the calling thread, as a container may for all.
bool ForbidReadingProcesses() {
  std::array<sock_filter, 4> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(SharedMemoryTest, LargeBlocksArriveWhetherOrNotTheRanksMayReadEachOther) {
  for (const int ranks : {2, 3}) {
    for (const bool is_forbidden : {false, true}) {
      RunOnRanks(ranks, kUnchecked, [&](World& world) {
        if (is_forbidden && world.rank() == 1) EXPECT_TRUE(ForbidReadingProcesses());
        const Group group = world.Everyone();
        const at::Tensor whole = at::arange(2'000'003).remainder(61).to(at::kBFloat16);
        const at::Tensor sum =
            whole.to(at::kFloat) * (ranks * (ranks + 1) / 2);  // NOLINT(bugprone-integer-division)
        const at::Tensor term = whole * (group.rank() + 1);
        EXPECT_TRUE(Equal(group.AllGather(group.LocalSlice(whole, 0), 0, whole.numel()), whole));
        EXPECT_TRUE(Equal(group.ReduceScatter(term, 0, at::kFloat), group.LocalSlice(sum, 0)));
        const at::Tensor x = term.clone();
        group.AllReduce(x);
        EXPECT_TRUE(Equal(x, sum.to(at::kBFloat16)));
        group.Broadcast(term, 1);
        EXPECT_TRUE(Equal(term, whole * 2));
      });
    }
  }
}

}  // namespace
}  // namespace tessera
