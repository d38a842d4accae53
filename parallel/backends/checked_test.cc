#include <ATen/ATen.h>
#include <ATen/native/Resize.h>
#include <gmock/gmock.h>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Checked, AMissedWaitReadsPoison) {
  RunOnRanks(2, kChecked, [](World& world) {
    const at::Tensor x = Values({1, 2});
    Work work = world.Everyone().StartAllReduce(x);
    world.Everyone().Barrier();  // By now any other backend would have the sum in place.
    EXPECT_TRUE(x.isnan().all().item<bool>());
    EXPECT_TRUE(Equal(work.Wait(), Values({2, 4})));
  });
}

TEST(Checked, CatchesAnInputThatIsChangedEarly) {
  RunOnRanks(2, kChecked, [](World& world) {
    const at::Tensor x = Values({1, 2});
    Work work = world.Everyone().StartAllGather(x, 0, 4);
    x[1] = 5;
    EXPECT_THAT(ErrorOf([&] { work.Wait(); }), HasSubstr("changed before its Wait"));
  });
}

TEST(Checked, CatchesAnInputThatIsFreedEarly) {
  RunOnRanks(2, kChecked, [](World& world) {
    const at::Tensor x = Values({1, 2});
    Work work = world.Everyone().StartReduceScatter(x, 0);
    at::native::resize_bytes_cpu(x.storage().unsafeGetStorageImpl(), 0);
    EXPECT_THAT(ErrorOf([&] { work.Wait(); }), HasSubstr("freed before its Wait"));
  });
}

TEST(Checked, AFailedCallFailsAtEveryWait) {
  RunOnRanks(2, kChecked, [](World& world) {
    const at::Tensor x = Values({1, 2});
    Work work = world.Everyone().StartAllGather(x, 0, 4);
    x[1] = 5;
    const std::string first = ErrorOf([&] { work.Wait(); });
    EXPECT_THAT(first, HasSubstr("changed before its Wait"));
    EXPECT_EQ(ErrorOf([&] { work.Wait(); }), first);
  });
}

// Shared memory compares calls by itself; Gloo needs the checked backend.
class MismatchedCalls : public testing::TestWithParam<WorldOptions> {};

TEST_P(MismatchedCalls, GiveAnErrorThatShowsBoth) {
  RunOnRanks(2, GetParam(), [](World& world) {
    const Group group = world.GroupOf("doomed", {0, 1});
    EXPECT_THAT(ErrorOf([&] { group.AllReduce(at::zeros({3 + world.rank()})); }),
                AllOf(HasSubstr("of 3 Float"), HasSubstr("of 4 Float")));
  });
}

TEST_P(MismatchedCalls, IncludeAllToAllSizesThatDisagree) {
  RunOnRanks(2, GetParam(), [](World& world) {
    const Group group = world.GroupOf("doomed", {0, 1});
    const std::vector<int64_t> expected = {1 + world.rank(), 2 - world.rank()};
    EXPECT_THAT(ErrorOf([&] { group.AllToAll(at::zeros({2}), {1, 1}, expected); }),
                HasSubstr("were expected"));
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, MismatchedCalls,
                         testing::Values(WorldOptions{BackendKind::kGloo, true, kTestTimeout},
                                         WorldOptions{BackendKind::kSharedMemory, false,
                                                      kTestTimeout}));

}  // namespace
}  // namespace tessera
