// That the fake GPU and the strict NCCL do catch what they are for, and how a job on NCCL ends.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"
#include "tests/support/strict_nccl.h"

namespace tessera {
namespace {

using testing::HasSubstr;

void RunOn(StrictNccl& nccl, const RankBody& body) {
  RunOnRanks(2, kUnchecked, body, /*host_of=*/nullptr,
             {fake_gpu::Device(), std::bind_front(&StrictNccl::Connect, &nccl)});
}

TEST(FakeGpuTest, RefusesMixedDevicesAndNoticesWaits) {
  const at::Tensor x = at::ones({2, 2}, fake_gpu::Device());
  EXPECT_THAT(ErrorOf([&] { x.mm(at::ones({2, 2})); }), HasSubstr("device"));
  fake_gpu::ForbidWaits(true);
  const at::Tensor y = x.mm(x) + 1;
  EXPECT_THAT(ErrorOf([&] { y.sum().item<float>(); }), HasSubstr("The host waits"));
  EXPECT_THAT(ErrorOf([&] { y.cpu(); }), HasSubstr("The host waits"));
  fake_gpu::ForbidWaits(false);
  EXPECT_EQ(y.sum().item<float>(), 12);
}

TEST(StrictNcclTest, CatchesLaunchesInAnotherOrder) {
  StrictNccl nccl;
  RunOn(nccl, [](World& world) {
    const std::vector<Group> groups = {world.GroupOf("a", {0, 1}), world.GroupOf("b", {0, 1})};
    Work first = groups[world.rank()].StartAllReduce(Values({1}));
    groups[1 - world.rank()].StartAllReduce(Values({1})).Wait();
    first.Wait();
  });
  EXPECT_EQ(nccl.BrokenRules(), "Rank 0 launched on a where rank 1 launched on b.");
}

TEST(StrictNcclTest, CatchesAMissedWait) {
  StrictNccl nccl;
  RunOn(nccl, [](World& world) {
    const at::Tensor x = Values({1});
    Work work = world.Everyone().StartAllReduce(x);
    EXPECT_TRUE(x.isnan().item<bool>());
    EXPECT_TRUE(Equal(work.Wait(), Values({2})));
  });
}

TEST(StreamBackendTest, LeavingShutsDownAndLaterCallsFail) {
  StrictNccl nccl;
  RunOn(nccl, [](World& world) {
    const Group group = world.Everyone();
    world.Leave();
    EXPECT_THAT(ErrorOf([&] { group.AllReduce(Values({1})); }),
                HasSubstr("after its World's Leave"));
  });
  EXPECT_EQ(nccl.aborts(), 0);
  EXPECT_EQ(nccl.BrokenRules(), "");
}

TEST(StreamBackendTest, AFailedCallOrAWorldThatIsDroppedAborts) {
  StrictNccl nccl;
  RunOn(nccl, [&](World& world) {
    const Group group = world.GroupOf("doomed", {0, 1});
    EXPECT_THAT(ErrorOf([&] { group.AllReduce(at::ones({1 + world.rank()}, Here())); }),
                HasSubstr("on group \"doomed\""));
  });
  EXPECT_EQ(nccl.aborts(), 2);

  World::Join(c10::make_intrusive<c10d::HashStore>(), 0, 1, {}, Host::OfThisProcess(),
              {fake_gpu::Device(), std::bind_front(&StrictNccl::Connect, &nccl)})
      ->Everyone();
  EXPECT_EQ(nccl.aborts(), 3);
  EXPECT_EQ(nccl.BrokenRules(), "");
}

TEST(StreamBackendTest, CpuTensorsGoAroundItAndAMixIsRefused) {
  StrictNccl nccl;
  RunOn(nccl, [](World& world) {
    const Group group = world.Everyone();
    const at::Tensor on_host = at::ones({2});
    group.AllReduce(on_host);
    EXPECT_TRUE(Equal(on_host, at::full({2}, 2.0F)));
    const int peer = 1 - world.rank();
    EXPECT_THAT(ErrorOf([&] { group.Exchange({{on_host, peer}}, {{Values({0}), peer}}); }),
                HasSubstr("different devices"));
  });
}

}  // namespace
}  // namespace tessera
