#include "trainer/data/loader.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "parallel/status.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

// Each sample is its position, and 21 is bad.
class Counting final : public BatchSource {
 public:
  int64_t size() const override { return 100; }
  absl::StatusOr<Batch> Read(Range positions) const override {
    if (ClipTo({21, 22}, positions).size() > 0) return BadInput("21 is bad.");
    const bool ahead = std::this_thread::get_id() != maker_;
    return Batch{{"x", at::arange(positions.begin, positions.end, at::kDouble)},
                 {"ahead", at::tensor(ahead ? 1 : 0)}};
  }
  int64_t tokens_per_sample() const override { return 1; }
  std::string Describe() const override { return "numbers"; }

 private:
  std::thread::id maker_ = std::this_thread::get_id();
};

// Any read but the first never ends.
class Stuck final : public BatchSource {
 public:
  int64_t size() const override { return 2; }
  absl::StatusOr<Batch> Read(Range positions) const override {
    is_stuck = positions.begin > 0;
    is_stuck.notify_all();
    while (is_stuck) pause();
    return Batch();
  }
  int64_t tokens_per_sample() const override { return 1; }
  std::string Describe() const override { return "a disk that hangs"; }

  mutable std::atomic<bool> is_stuck = false;
};

TEST(LoaderTest, ItEndsThoughAReadAheadIsStuck) {
  World world;
  const auto source = std::make_shared<Stuck>();
  {
    Loader loader(source, world, Layout::Create({}, 1).value(), {.prefetch = true});
    ASSERT_TRUE(loader.Read(0, 2, 1).ok());
    source->is_stuck.wait(false);
  }
  EXPECT_GT(source.use_count(), 1);  // The read still has its source.
}

TEST(LoaderTest, ATensorGroupSharesItsSamplesAndDataRanksSplitThem) {
  RunOnRanks(4, [](World& world) {
    Loader loader(std::make_shared<Counting>(), world,
                  Layout::Create({.tensor_degree = 2}, 4).value(), {4});
    EXPECT_TRUE(Equal(loader.Read(12, 100, 4)->at(0).tensors["x"],
                      world.rank() < 2 ? Values({12, 13}) : Values({14, 15})));
  });
}

TEST(LoaderTest, ReadsAheadButReportsAnErrorOnlyAtItsStepAndOnAllRanks) {
  RunOnRanks(2, [](World& world) {
    Loader loader(std::make_shared<Counting>(), world, Layout::Create({}, 2).value(),
                  {.global_size = 2, .prefetch = true});
    for (const auto& [position, ahead] : {std::pair{0, 0}, {2, 1}, {16, 0}, {18, 1}}) {
      MicroBatch batch = loader.Read(position, 100, position).value().at(0);
      EXPECT_EQ(batch.tensors["x"].item<int>(), position + world.rank());
      EXPECT_EQ(batch.tensors["ahead"].item<int>(), ahead);
      EXPECT_EQ(batch.step, position);
    }
    EXPECT_EQ(loader.Read(20, 100, 0).status(), BadInput("21 is bad. (On rank 1.)"));
  });
}

}  // namespace
}  // namespace tessera
