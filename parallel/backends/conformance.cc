// Tests Group's guarantees on every backend and device.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <latch>
#include <thread>

#include "parallel/in_pieces.h"
#include "tests/support/platform.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

class Conformance : public testing::TestWithParam<Platform> {
 protected:
  static bool RanksAreThreads(int ranks) {
    return GetParam().shares_memory && GetParam().max_ranks >= ranks;
  }

  // Runs `body` once for each group size in `sizes` that the platform supports.
  static void OnRanks(std::initializer_list<int> sizes, void (*body)(const Group&)) {
    if (std::min(sizes) > GetParam().max_ranks) GTEST_SKIP() << "It needs more ranks.";
    for (const int size : sizes) {
      if (size <= GetParam().max_ranks) {
        GetParam().Run(size, [&](World& world) { body(world.Everyone()); });
      }
    }
  }
};

// Returns one rank's input. Its values are integers, so that sums are exact in any order.
at::Tensor Term(at::IntArrayRef shape, int rank) {
  return (at::arange(c10::multiply_integers(shape), Here()) * (rank + 1) + rank).view(shape);
}

at::Tensor SumOfTerms(at::IntArrayRef shape, int ranks) {
  at::Tensor sum = at::zeros(shape, Here());
  for (int rank = 0; rank < ranks; ++rank) sum += Term(shape, rank);
  return sum;
}

// Shapes that split evenly, split unevenly, are shorter than the group, are empty, and are several
// times the size of a shared-memory slot.
std::vector<std::vector<int64_t>> Shapes() {
  return {{12, 12}, {5, 7, 3}, {1, 2}, {0, 3}, {1001, 701}};
}

TEST_P(Conformance, AllReduceSums) {
  OnRanks({1, 2, 3, 4}, [](const Group& group) {
    for (const auto& shape : Shapes()) {
      const at::Tensor x = Term(shape, group.rank());
      group.AllReduce(x);
      EXPECT_TRUE(Equal(x, SumOfTerms(shape, group.size())));
    }
  });
}

TEST_P(Conformance, AllReduceTakesExtremesOfScalarsAndKeepsNan) {
  OnRanks({1, 2, 3}, [](const Group& group) {
    const int n = group.size();
    for (const auto dtype : {at::kLong, at::kInt, at::kByte, at::kFloat, at::kHalf}) {
      for (const auto& [op, expected] :
           {std::pair(ReduceOp::kMax, n), {ReduceOp::kMin, 1}, {ReduceOp::kSum, n * (n + 1) / 2}}) {
        const at::Tensor x = at::full({}, group.rank() + 1, Here(dtype));
        group.AllReduce(x, op);
        EXPECT_EQ(x.item<int>(), expected) << dtype;
      }
    }
    const at::Tensor x = at::ones({n}, Here(at::kFloat));
    x[group.rank()].fill_(NAN);
    group.AllReduce(x, ReduceOp::kMax);
    EXPECT_TRUE(x.isnan().all().item<bool>());
  });
}

TEST_P(Conformance, LowPrecisionIsSummedInFloat32) {
  OnRanks({1, 4, 5}, [](const Group& group) {
    // Adding a 1 at a time would stay at 256. 259 rounds to 260.
    const int n = group.size();
    const int sum = n == 1 ? 256 : 260;
    const at::Tensor x = at::full({n}, group.rank() == 0 ? 256 : 1, Here(at::kBFloat16));
    EXPECT_EQ(group.ReduceScatter(x, 0).item<float>(), sum);
    group.AllReduce(x);
    EXPECT_TRUE(Equal(x, at::full({n}, sum, at::kBFloat16)));
  });
}

TEST_P(Conformance, AReduceScatterCanWiden) {
  OnRanks({2}, [](const Group& group) {
    const at::Tensor x = at::full({2}, group.rank() == 0 ? 256 : 1, Here(at::kBFloat16));
    EXPECT_TRUE(Equal(group.ReduceScatter(x, 0, at::kFloat), at::full({1}, 257, at::kFloat)));
  });
}

TEST_P(Conformance, AllGatherAndReduceScatterWorkOnAnyDim) {
  OnRanks({1, 2, 3, 4}, [](const Group& group) {
    for (const auto& shape : Shapes()) {
      for (const int64_t dim : {0, 1, -1}) {
        const at::Tensor whole = Term(shape, 0);
        EXPECT_TRUE(
            Equal(group.AllGather(group.LocalSlice(whole, dim), dim, whole.size(dim)), whole));
        EXPECT_TRUE(Equal(group.ReduceScatter(Term(shape, group.rank()), dim),
                          group.LocalSlice(SumOfTerms(shape, group.size()), dim)));
      }
    }
  });
}

TEST_P(Conformance, AllGatherWorksInPlace) {
  OnRanks({1, 4}, [](const Group& group) {
    for (const auto& shape : Shapes()) {
      const at::Tensor whole = at::zeros(shape, Here());
      group.LocalSlice(whole, 0).copy_(group.LocalSlice(Term(shape, 0), 0));
      group.StartAllGatherInPlace(whole).Wait();
      EXPECT_TRUE(Equal(whole, Term(shape, 0)));
    }
  });
}

TEST_P(Conformance, AllToAllTakesUnevenAndEmptySplits) {
  OnRanks({1, 2, 3}, [](const Group& group) {
    // Rank 0 sends nothing, and only the last pair needs several rounds of shared memory.
    const auto block = [](int from, int to) {
      const int rows = from == 2 && to == 1 ? 100'000 : from * (to + 1);
      return Term({rows, 3}, 10 * from + to);
    };
    std::vector<at::Tensor> sent;
    std::vector<at::Tensor> expected;
    std::vector<int64_t> send_rows;
    std::vector<int64_t> receive_rows;
    for (int peer = 0; peer < group.size(); ++peer) {
      send_rows.push_back(sent.emplace_back(block(group.rank(), peer)).size(0));
      receive_rows.push_back(expected.emplace_back(block(peer, group.rank())).size(0));
    }
    EXPECT_TRUE(Equal(group.AllToAll(at::cat(sent), send_rows, receive_rows), at::cat(expected)));
  });
}

TEST_P(Conformance, BroadcastComesFromAnyRootInAnyDtype) {
  OnRanks({1, 3}, [](const Group& group) {
    for (int root = 0; root < group.size(); ++root) {
      for (const auto& shape : Shapes()) {
        const at::Tensor x = Term(shape, group.rank());
        group.Broadcast(x, root);
        EXPECT_TRUE(Equal(x, Term(shape, root)));
      }
      const at::Tensor shorts = Term({3}, group.rank()).to(at::kShort);
      group.Broadcast(shorts, root);
      EXPECT_TRUE(Equal(shorts, Term({3}, root).to(at::kShort)));
    }
  });
}

TEST_P(Conformance, MessagesArriveInOrderAndInvolveOnlyTheirPeers) {
  OnRanks({3}, [](const Group& group) {
    for (const auto& shape : Shapes()) {
      if (group.rank() == 2) group.Send(Term(shape, 2), 0);
      if (group.rank() != 0) continue;
      const at::Tensor x = at::empty(shape, Here());
      group.Receive(x, 2);
      EXPECT_TRUE(Equal(x, Term(shape, 2)));
    }
  });
}

TEST_P(Conformance, AnExchangeAroundARingDoesNotDeadlock) {
  OnRanks({2, 3}, [](const Group& group) {
    const int next = (group.rank() + 1) % group.size();
    const int previous = (group.rank() + group.size() - 1) % group.size();
    const at::Tensor large = at::empty({300'000}, Here());
    const at::Tensor small = at::empty({2}, Here());
    group.Exchange({{Term({300'000}, group.rank()), next}, {Term({2}, group.rank()), next}},
                   {{large, previous}, {small, previous}});
    EXPECT_TRUE(Equal(large, Term({300'000}, previous)));
    EXPECT_TRUE(Equal(small, Term({2}, previous)));
  });
}

TEST_P(Conformance, AStridedViewIsWrittenAndItsNeighboursAreNot) {
  OnRanks({2}, [](const Group& group) {
    const auto fresh = [&] { return Values({1, 2, 3, 4}).view({2, 2}) + 10 * group.rank(); };
    const auto expect_column = [&](const at::Tensor& x, const at::Tensor& first) {
      EXPECT_TRUE(Equal(x.select(1, 0), first));
      EXPECT_TRUE(Equal(x.select(1, 1), fresh().select(1, 1)));
    };
    at::Tensor x = fresh();
    group.AllReduce(x.select(1, 0));
    expect_column(x, Values({12, 16}));
    x = fresh();
    group.Broadcast(x.select(1, 0), 0);
    expect_column(x, Values({1, 3}));
    x = fresh();
    group.rank() == 0 ? group.Send(x.select(1, 0), 1) : group.Receive(x.select(1, 0), 0);
    expect_column(x, Values({1, 3}));
    EXPECT_TRUE(Equal(group.AllGather(fresh().select(1, 0).slice(0, 0, 1), 0, 2), Values({1, 11})));
    EXPECT_TRUE(Equal(group.AllToAll(fresh().select(1, 0), {1, 1}, {1, 1}),
                      Values({1, 11}) + 2 * group.rank()));
  });
}

TEST_P(Conformance, StartedCallsNeedNoPeerAndCanBeWaitedForInAnyOrder) {
  if (GetParam().max_ranks < 2) GTEST_SKIP() << "It needs more ranks.";
  const auto start_and_wait = [](const Group& group, const Group& first_has_started) {
    const int peer = 1 - group.rank();
    if (group.rank() == 1) first_has_started.Barrier();
    const at::Tensor own = Term({4}, group.rank());
    std::vector<Work> works;
    works.push_back(group.StartAllReduce(own.clone()));
    works.push_back(group.StartAllGather(own, 0, 8));
    works.push_back(group.StartReduceScatter(own, 0));
    works.push_back(group.StartBroadcast(own.clone(), 1));
    works.push_back(group.StartAllToAll(own, {2, 2}, {2, 2}));
    works.push_back(group.StartExchange({{own, peer}}, {{at::empty_like(own), peer}}));
    if (group.rank() == 0) first_has_started.Barrier();

    const std::vector<at::Tensor> expected = {
        SumOfTerms({4}, 2),
        at::cat({Term({4}, 0), Term({4}, 1)}),
        group.LocalSlice(SumOfTerms({4}, 2), 0),
        Term({4}, 1),
        at::cat({group.LocalSlice(Term({4}, 0), 0), group.LocalSlice(Term({4}, 1), 0)}),
        Term({4}, peer)};
    if (group.rank() == 0) works[0].Wait();
    for (size_t i = works.size(); i-- > 0;) EXPECT_TRUE(Equal(works[i].Wait(), expected[i])) << i;
  };
  GetParam().Run(2, [&](World& world) {
    // NCCL's first call of each kind does wait for the peer, to connect to it.
    start_and_wait(world.Everyone(), Group());
    start_and_wait(world.Everyone(), world.GroupOf("aside", {0, 1}));
  });
}

TEST_P(Conformance, ACallWhoseWorkIsDroppedStillRuns) {
  OnRanks({2}, [](const Group& group) {
    if (group.rank() == 0) {
      static_cast<void>(group.StartSend(Values({7}), 1));
    } else {
      EXPECT_TRUE(Equal(group.StartReceive(Values({0}), 0).Wait(), Values({7})));
    }
  });
}

TEST_P(Conformance, BarrierHoldsRanksUntilAllArrive) {
  if (!RanksAreThreads(4)) GTEST_SKIP() << "It needs 4 threads.";
  std::atomic<int> arrived = 0;
  GetParam().Run(4, [&](World& world) {
    const Group group = world.Everyone();
    std::this_thread::sleep_for(10ms * world.rank());
    ++arrived;
    group.Barrier();
    EXPECT_EQ(arrived, 4);
  });
}

TEST_P(Conformance, AMeshGroupTimesOutNamingItselfAndTheCall) {
  if (!RanksAreThreads(4)) GTEST_SKIP() << "It needs 4 threads.";
  std::latch timed_out(1);
  std::latch done(4);
  GetParam().run(4, /*timeout=*/3s, [&](World& world) {
    world.Everyone();
    const Group tensor = world.GroupAlong(*Mesh::Create({{"data", 2}, {"tensor", 2}}), {"tensor"});
    tensor.Barrier();  // A sparse group connects at its first call.
    if (world.rank() == 2) {
      const auto names_both = AllOf(HasSubstr("\"tensor\" (ranks 2, 3)"), HasSubstr("all-reduce"));
      EXPECT_THAT(ErrorOf([&] { tensor.AllReduce(Values({1})); }), names_both);
      EXPECT_THAT(ErrorOf([&] { tensor.Broadcast(Values({1}), 0); }), names_both)
          << "The group should be dead.";
      timed_out.count_down();
    }
    timed_out.wait();
    // A backend that shuts down with its peers must first find out that this one is gone.
    if (world.rank() == 3) ErrorOf([&] { tensor.AllReduce(Values({1})); });
    done.arrive_and_wait();  // That can take a whole timeout, which leaving must not count.
  });
}

// The shapes grow and shrink, and a rank may be a whole call ahead of another.
TEST_P(Conformance, PiecesMakeUpAnAllGatherAndAReduceScatter) {
  OnRanks({1, 2, 3, 4}, [](const Group& group) {
    for (const int64_t dim : {0, 1}) {
      for (const auto& shape : Shapes()) {
        const at::Tensor whole = Term(shape, static_cast<int>(dim));
        const at::Tensor gathered = at::zeros_like(whole);
        GatherInPieces(group, group.LocalSlice(whole, dim), dim, shape[dim],
                       [&](Range range, const at::Tensor& piece) {
                         gathered.narrow(dim, range.begin, range.size()).add_(piece);
                       });
        EXPECT_TRUE(Equal(gathered, whole));
        const at::Tensor term = Term(shape, group.rank());
        const auto sum =
            StartSumInPieces(group, shape, dim, Here(), [&](Range range, const at::Tensor& piece) {
              piece.copy_(term.narrow(dim, range.begin, range.size()));
            });
        EXPECT_TRUE(Equal(sum(), group.LocalSlice(SumOfTerms(shape, group.size()), dim)));
      }
    }
  });
}

TEST_P(Conformance, BadArgumentsThrowBeforeAnythingIsSent) {
  OnRanks({2}, [](const Group& group) {
    const at::Tensor x = Values({1, 2, 3});
    EXPECT_THAT(ErrorOf([&] { group.AllGather(x, 0, 4); }), HasSubstr("should hold 2 of the 4"));
    EXPECT_THAT(ErrorOf([&] { group.ReduceScatter(x, 1); }), HasSubstr("out of range"));
    EXPECT_THAT(ErrorOf([&] { group.ReduceScatter(x, 0, at::kFloat); }), HasSubstr("cannot widen"));
    EXPECT_THAT(ErrorOf([&] { group.AllToAll(x, {1, 1}, {1, 1}); }), HasSubstr("split 3 rows"));
    EXPECT_THAT(ErrorOf([&] { group.Broadcast(x, 2); }), HasSubstr("members 0 to 1"));
    EXPECT_THAT(ErrorOf([&] { group.Send(x, group.rank()); }), HasSubstr("has no peer"));
  });
}

INSTANTIATE_TEST_SUITE_P(Platforms, Conformance, testing::ValuesIn(Platforms()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace tessera
