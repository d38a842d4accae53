#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "absl/strings/str_cat.h"
#include "parallel/agree.h"
#include "parallel/world.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

double SumOverRanks(const Group& group, double value) {
  const at::Tensor sum = Values({value});
  group.AllReduce(sum);
  return sum.item<double>();
}

TEST(World, GroupsInsideAHostUseSharedMemoryAndOthersGloo) {
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  const auto host_of = [](int rank) { return Host{absl::StrCat("host", rank / 2), "all", 8}; };
  RunOnRanks(
      4, {},
      [](World& world) {
        EXPECT_EQ(world.num_hosts(), 2);
        EXPECT_EQ(world.threads_per_rank(), 4);
        const Mesh mesh = Mesh::Create({{"across", 2}, {"inside", 2}}).value();
        EXPECT_EQ(SumOverRanks(world.GroupAlong(mesh, {"inside"}), world.rank()),
                  world.rank() < 2 ? 1 : 5);
        EXPECT_EQ(world.DescribeBackends(), "shared memory");
        EXPECT_EQ(SumOverRanks(world.GroupAlong(mesh, {"across"}), world.rank()),
                  world.rank() % 2 == 0 ? 2 : 4);
        EXPECT_EQ(world.DescribeBackends(), "shared memory and Gloo");
      },
      host_of);
}

TEST(World, RanksPinnedToTheirOwnCoresKeepThemAll) {
  RunOnRanks(
      2, {}, [](World& world) { EXPECT_EQ(world.threads_per_rank(), 3); },
      [](int rank) { return Host{"host", absl::StrCat("set", rank), 3}; });
}

TEST(World, AGroupKeepsTheOrderOfItsRanks) {
  RunOnRanks(3, [](World& world) {
    if (world.rank() == 1) {
      EXPECT_THAT(ErrorOf([&] { world.GroupOf("pair", {2, 0}); }), HasSubstr("with 1 among them"));
      return;
    }
    const Group pair = world.GroupOf("pair", {2, 0});
    EXPECT_TRUE(Equal(pair.AllGather(Values({1.0 * world.rank()}), 0, 2), Values({2, 0})));
  });
}

TEST(World, SaysHowManyRanksJoined) {
  const LoopbackListener listener = LoopbackListener::Open().value();
  const auto store = listener.Serve(10s);
  const Rendezvous place{.world_size = 2, .port = listener.port, .launcher_serves_store = true};
  EXPECT_THAT(World::Join(place, {.timeout = 1s}).status().message(),
              AllOf(HasSubstr("1 of 2 ranks joined"), HasSubstr("Missing: 1")));
}

TEST(World, AllRanksAreClientsOfALaunchersStore) {
  const LoopbackListener listener = LoopbackListener::Open().value();
  const auto store = listener.Serve(10s);
  for (const char* attempt : {"first", "restarted"}) {
    const auto rank_main = [&](int rank) {
      World world = World::Join({.rank = rank,
                                 .world_size = 2,
                                 .port = listener.port,
                                 .launcher_serves_store = true,
                                 .attempt = attempt})
                        .value();
      EXPECT_EQ(SumOverRanks(world.Everyone(), rank + 1), 3);
      world.Leave();
    };
    const std::jthread first(rank_main, 0);
    const std::jthread second(rank_main, 1);
  }
}

TEST(World, RanksThatTorchrunRestartsMeetWhereverTheirPredecessorsDied) {
  const LoopbackListener listener = LoopbackListener::Open().value();
  const auto store = listener.Serve(10s);
  const auto place = [&](int rank) {
    return Rendezvous{.rank = rank,
                      .world_size = 3,
                      .port = listener.port,
                      .launcher_serves_store = true,
                      .launcher = Rendezvous::Launcher::kTorchrun};
  };
  for (int attempt = 0; attempt < 2; ++attempt) {
    // Two ranks give up before the third has come, which then is the first of the next attempt.
    for (const int rank : {0, 1}) {
      EXPECT_THAT(place(rank).Connect(200ms).status().message(), HasSubstr("ranks joined within"));
    }
    store->set("exception_dump", std::string("1"));
    std::vector<std::jthread> ranks;
    for (const int rank : {2, 1, 0}) {
      ranks.emplace_back([&, rank] {
        World world = World::Join(place(rank), kUnchecked).value();
        EXPECT_FALSE(store->check({"exception_dump"}));
        EXPECT_EQ(SumOverRanks(world.Everyone(), rank), 3);
        world.Leave();
      });
      std::this_thread::sleep_for(100ms);
    }
  }
}

TEST(World, AGroupOfThousandsHasAShortKey) {
  Membership all{.ranks = std::vector<int>(1 << 14)};
  std::iota(all.ranks.begin(), all.ranks.end(), 0);
  Membership swapped = all;
  std::swap(swapped.ranks[5], swapped.ranks[6]);
  EXPECT_LT(all.Fingerprint().size(), 40);
  EXPECT_NE(all.Fingerprint(), swapped.Fingerprint());
}

TEST(World, ALargeGroupAcrossUnequalHostsAgreesOverAFewSockets) {
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  constexpr int kRanks = 37;
  const auto descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const int64_t before = descriptors();
  const auto body = [&](World& world) {
    const Group everyone = world.Everyone();
    EXPECT_EQ(world.HostNumbers()[world.rank()], world.rank() % 5);
    EXPECT_EQ(SumOverRanks(everyone, 1), kRanks);
    EXPECT_EQ(BroadcastText(everyone, absl::StrCat(world.rank()), 22), "22");
    const std::string own(world.rank() % 3, static_cast<char>('A' + world.rank()));
    EXPECT_EQ(ScatterTexts(everyone, GatherTexts(everyone, own)), own);
    if (world.rank() == 0) EXPECT_LT(descriptors() - before, 3 * kRanks);
    everyone.Barrier();
  };
  RunOnRanks(kRanks, kUnchecked, body,
             [](int rank) { return Host{absl::StrCat("host", rank % 5)}; });
}

TEST(World, NamesAPortThatIsTaken) {
  const LoopbackListener taken = LoopbackListener::Open().value();
  EXPECT_THAT(World::Join({.world_size = 2, .port = taken.port}).status().message(),
              AllOf(HasSubstr(absl::StrCat("port ", taken.port)), HasSubstr("in use")));
  close(taken.fd);
}

TEST(Rendezvous, ReadsAndChecksTorchrunsEnvironment) {
  EXPECT_FALSE(Rendezvous::FromEnvironment()->has_value());
  setenv("WORLD_SIZE", "4", 1);
  EXPECT_THAT(Rendezvous::FromEnvironment().status().message(), HasSubstr("RANK is not set"));
  setenv("RANK", "4", 1);
  EXPECT_THAT(Rendezvous::FromEnvironment().status().message(), HasSubstr("from 0 to 3"));
  setenv("RANK", "0", 1);
  setenv("MASTER_ADDR", "localhost", 1);
  setenv("MASTER_PORT", "1234", 1);
  const auto read = [] { return Rendezvous::FromEnvironment()->value_or(Rendezvous()); };
  setenv("LOCAL_RANK", "2", 1);
  EXPECT_EQ(read().local_rank, 2);
  EXPECT_EQ(read().port, 1234);
  EXPECT_TRUE(read().serves_store());
  setenv("TORCHELASTIC_USE_AGENT_STORE", "True", 1);
  EXPECT_FALSE(read().serves_store());
  unsetenv("RANK");
  unsetenv("WORLD_SIZE");
}

TEST(World, GroupsOfTheSameRanksShareACommunicatorOnlyOnOneChannel) {
  std::array<int, 2> connections{};
  const auto connect = [&](const auto&, const Membership& membership, at::Device) {
    ++connections.at(membership.index);
    return nullptr;
  };
  const auto body = [&](World& world) {
    const Group first = world.GroupOf("first", {0, 1}, Channel::kForeground);
    const Group second = world.GroupOf("second", {0, 1}, Channel::kForeground);
    world.Everyone();
    EXPECT_EQ(connections.at(world.rank()), 1);
    world.GroupOf("first", {0, 1}, Channel::kShards);
    world.GroupOf("own", {0, 1});
    world.GroupOf("own", {0, 1});
    world.GroupOf("other", {0, 1});
    world.GroupOf("host", {0, 1}, Channel::kHost);
    EXPECT_EQ(connections.at(world.rank()), 4);
    EXPECT_THAT(ErrorOf([&] { second.AllReduce(at::ones({1 + world.rank()})); }),
                HasSubstr("on group \"second\""));
  };
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto run = [&](int rank) {
    World world = World::Join(store, rank, 2, kUnchecked, Host::OfThisProcess(),
                              {at::Device(at::kMeta), connect})
                      .value();
    body(world);
  };
  std::thread other(run, 1);
  run(0);
  other.join();
}

TEST(World, OnGlooAWriteToAClosedPeerIsAnErrorAndNotASignal) {
  RunOnRanks(2, {.backend = BackendKind::kGloo, .timeout = kTestTimeout}, [](World& world) {
    world.Everyone().Barrier();
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    close(ends[0]);
    EXPECT_EQ(write(ends[1], "x", 1) < 0 ? errno : 0, EPIPE);
    close(ends[1]);
  });
}

}  // namespace
}  // namespace tessera
