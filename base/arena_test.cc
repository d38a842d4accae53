#include "base/arena.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <span>
#include <thread>
#include <vector>

namespace tessera {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

TEST(ArenaTest, TakesTheSmallestGapAndMergesNeighbours) {
  Arena arena(kMebibyte);
  std::vector<void*> blocks;
  for (const size_t bytes : {640, 640, 640, 64, 128, 64}) blocks.push_back(arena.Allocate(bytes));
  for (const int i : {0, 2, 4}) arena.Free(blocks[i]);
  EXPECT_EQ(arena.Allocate(100), blocks[4]);
  arena.Free(blocks[1]);
  EXPECT_EQ(arena.Allocate(1920), blocks[0]);
  EXPECT_EQ(arena.Allocate(64), static_cast<std::byte*>(blocks[0]) + 2176);
}

TEST(ArenaTest, SaysWhenItIsFull) {
  Arena arena(4 * kMebibyte);
  EXPECT_TRUE(arena.Holds(arena.Allocate(3 * kMebibyte)));
  EXPECT_EQ(arena.Allocate(2 * kMebibyte), nullptr);
  EXPECT_EQ(arena.Allocate(SIZE_MAX), nullptr);
  EXPECT_FALSE(arena.Holds(&arena));
}

TEST(ArenaTest, BlocksOfManySizesAndThreadsNeverOverlapAndAllComeBack) {
  constexpr size_t kCapacity = 16 * kMebibyte;
  Arena arena(kCapacity);
  const auto churn = [&arena](size_t seed) {
    std::mt19937 random(seed);
    std::vector<std::span<uint8_t>> live(50);
    for (size_t i = 0; i < 5000 + live.size(); ++i) {
      const size_t slot = i < 5000 ? random() % live.size() : i - 5000;
      const auto mark = static_cast<uint8_t>(100 * seed + slot);
      ASSERT_EQ(std::ranges::count(live[slot], mark), live[slot].size());
      if (!live[slot].empty()) arena.Free(live[slot].data());
      if (i >= 5000) continue;
      const size_t bytes = 1 + random() % 20'000;
      live[slot] = {static_cast<uint8_t*>(arena.Allocate(bytes)), bytes};
      ASSERT_EQ(reinterpret_cast<uintptr_t>(live[slot].data()) % 64, 0);
      std::ranges::fill(live[slot], mark);
    }
  };
  std::thread other(churn, 1);
  churn(0);
  other.join();
  EXPECT_NE(arena.Allocate(kCapacity), nullptr);
}

TEST(ArenaTest, TensorsReuseItsMemory) {
  const at::Tensor older = at::ones({kMebibyte});
  UseArenaForTensors();
  const void* const first = at::ones({64 * kMebibyte}, at::kByte).data_ptr();
  // Fresh pages would hold zeros.
  const at::Tensor second = at::empty({64 * kMebibyte}, at::kByte);
  EXPECT_EQ(second.data_ptr(), first);
  EXPECT_EQ(second[-1].item<int>(), 1);
  EXPECT_EQ((older + older).sum().item<float>(), 2 * kMebibyte);
}

}  // namespace
}  // namespace tessera
