#include "parallel/devices.h"

#include <gmock/gmock.h>

namespace tessera {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr WorldOptions kAuto{.device = DeviceKind::kAuto};
constexpr WorldOptions kCuda{.device = DeviceKind::kCuda};

Host With(const std::vector<std::string>& gpus, const std::string& id = "host") {
  return {.id = id, .cuda = {13000, 13000, gpus}};
}

std::string ErrorFor(const std::vector<Host>& hosts, const WorldOptions& options) {
  const absl::Status status = PlanDevices(hosts, options).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  return std::string(status.message());
}

TEST(DevicesTest, EachRankTakesTheGpuOfItsPlaceOnItsHost) {
  const Host first = With({"a", "b", "c"}, "first");
  const Host second = With({"d", "e"}, "second");
  const DevicePlan plan = PlanDevices({first, second, first, second}, kAuto).value();
  EXPECT_THAT(plan.gpus, ElementsAre(0, 0, 1, 1));
  EXPECT_TRUE(plan.nccl);
}

TEST(DevicesTest, RanksInContainersOfTheirOwnGoByTheirLocalRanks) {
  std::vector<Host> hosts = {With({"a", "b"}, "one"), With({"a", "b"}, "two")};
  hosts[0].local_rank = 1;
  EXPECT_THAT(PlanDevices(hosts, kAuto).value().gpus, ElementsAre(1, 0));
}

TEST(DevicesTest, SlurmMayShowEachRankJustItsOwn) {
  const DevicePlan plan = PlanDevices({With({"a"}), With({"b"}), With({"c"})}, kAuto).value();
  EXPECT_THAT(plan.gpus, ElementsAre(0, 0, 0));
  EXPECT_TRUE(plan.nccl);
}

TEST(DevicesTest, RanksShareACardOnlyWithoutNccl) {
  // Containers hide that they are one host, but not that they have one card.
  const std::vector<Host> hosts = {With({"a"}, "one"), With({"b"}, "two"), With({"a"}, "three")};
  EXPECT_THAT(ErrorFor(hosts, kAuto),
              AllOf(HasSubstr("Ranks 0 and 2 would share a GPU"), HasSubstr("GLOO")));
  for (const WorldOptions& options :
       {WorldOptions{.backend = BackendKind::kGloo, .device = DeviceKind::kCuda},
        {.checked = true, .device = DeviceKind::kAuto},
        {.device = DeviceKind::kAuto, .may_share_gpus = true}}) {
    const DevicePlan plan = PlanDevices(hosts, options).value();
    EXPECT_THAT(plan.gpus, ElementsAre(0, 0, 0));
    EXPECT_FALSE(plan.nccl);
  }
}

TEST(DevicesTest, AutoMeansCpusOnlyWhereNoGpuCanBeExpected) {
  const Host no_driver{.cuda = {13000, 0, {}, "insufficient driver"}};
  EXPECT_THAT(PlanDevices({Host(), no_driver, With({})}, kAuto).value().gpus, ElementsAre());
  EXPECT_THAT(PlanDevices({With({"a"})}, {}).value().gpus, ElementsAre());
  EXPECT_THAT(ErrorFor({With({"a"}), With({})}, kAuto), HasSubstr("rank 1 sees no GPU"));
  EXPECT_THAT(
      ErrorFor({{.cuda = {13000, 12040, {}, "insufficient driver"}}}, kAuto),
      AllOf(HasSubstr("CUDA 12.4, too old for this build's 13.0"), HasSubstr("--config=cuda12")));
  EXPECT_THAT(ErrorFor({{.cuda = {13000, 13000, {}, "system not yet initialized"}}}, kAuto),
              HasSubstr("system not yet initialized"));
}

TEST(DevicesTest, AskingForWhatIsNotThereNamesTheFix) {
  EXPECT_THAT(ErrorFor({Host()}, kCuda), HasSubstr("--config=cuda"));
  EXPECT_THAT(ErrorFor({{.cuda = {13000, 0, {}, "insufficient driver"}}}, kCuda),
              HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(ErrorFor({With({})}, kCuda), HasSubstr("CUDA_VISIBLE_DEVICES"));
  EXPECT_THAT(ErrorFor({With({})}, {.backend = BackendKind::kNccl, .device = DeviceKind::kAuto}),
              HasSubstr("sees no GPU"));
  EXPECT_THAT(ErrorFor({With({"a"})}, {.backend = BackendKind::kNccl}),
              HasSubstr("cannot serve the device CPU"));
}

TEST(HostTest, SurvivesTheStore) {
  const Host host{"id", "0-3", 4, {13000, 12040, {"a", "b"}, "two words"}};
  EXPECT_EQ(Host::Parse(host.ToString()), host);
  EXPECT_EQ(Host::Parse(Host().ToString()), Host());
}

}  // namespace
}  // namespace tessera
