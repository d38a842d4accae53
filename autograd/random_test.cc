#include "autograd/random.h"

#include <ATen/core/PhiloxRNGEngine.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include <array>
#include <cmath>
#include <numbers>

#include "autograd/random_request.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

at::Tensor Normals(const RandomKey& key, int64_t count) {
  return RandomNormal(key, Sharding({count}).LocalBox(), {0, count}).to(at::kDouble);
}

TEST(RandomTest, AnyPartOfABoxHasTheValuesOfTheWholeTensor) {
  const RandomKey key{7, "weight", 3};
  const at::Tensor whole = Normals(key, int64_t{5} * 7 * 9).view({5, 7, 9}).to(at::kFloat);
  const Box box{{5, 7, 9}, {{1, 4}, {2, 7}, {3, 8}}};
  const at::Tensor part = whole.slice(0, 1, 4).slice(1, 2, 7).slice(2, 3, 8).flatten();
  EXPECT_TRUE(Equal(RandomNormal(key, box, {0, 75}), part));
  EXPECT_TRUE(Equal(RandomNormal(key, box, {13, 58}), part.slice(0, 13, 58)));
  EXPECT_EQ(RandomNormal(key, box, {13, 13}).numel(), 0);
}

TEST(RandomTest, AGpuThreadsArithmeticGivesTheSameValues) {
  const RandomKey key{3, "site", 5};
  for (const Box& box :
       {Box{{5, 7, 3}, {{1, 4}, {2, 7}, {1, 3}}},
        Box{{int64_t{1} << 31, 9}, {{(int64_t{1} << 31) - 2, int64_t{1} << 31}, {0, 9}}}, Box{}}) {
    const Range elements{box.Numel() / 3, box.Numel()};
    for (const auto distribution :
         {philox::Distribution::kUniform, philox::Distribution::kNormal}) {
      const philox::Request request = RequestFor(key, distribution, box, elements);
      std::vector<float> values(request.count);
      for (int64_t i = 0; i < request.count; ++i) values[i] = request.ValueAt(i);
      const auto draw =
          distribution == philox::Distribution::kNormal ? RandomNormal : RandomUniform;
      EXPECT_TRUE(Equal(at::tensor(values), draw(key, box, elements, at::kCPU)));
    }
  }
}

TEST(RandomTest, TheBitsAreThoseOfLibtorchsPhilox) {
  for (const uint64_t number : {uint64_t{0}, uint64_t{0xfedcba9876543210}}) {
    at::Philox4_32 engine(number + 1, number / 3, number / 5);
    std::array<uint32_t, philox::kLanes> words{};
    philox::Bits(number + 1, number / 3, number / 5, words.data());
    for (const uint32_t word : words) EXPECT_EQ(word, engine());
  }
}

TEST(RandomTest, SeedNameStepAndNeighboursAreUncorrelated) {
  constexpr int64_t kCount = 100000;
  const at::Tensor base = Normals({1, "a", 1}, kCount);
  for (const at::Tensor& other : {Normals({2, "a", 1}, kCount), Normals({1, "b", 1}, kCount),
                                  Normals({1, "a", 2}, kCount), base.roll(1), base.roll(4)}) {
    EXPECT_LT(std::abs((base * other).mean().item<double>()), 4 / std::sqrt(kCount));
  }
}

TEST(RandomTest, BothDistributionsPassAKolmogorovSmirnovTest) {
  constexpr int64_t kCount = 1000000;
  const at::Tensor normal_cdf = (1 + (Normals({}, kCount) / std::numbers::sqrt2).erf()) / 2;
  const at::Tensor uniform = RandomUniform({}, Sharding({kCount}).LocalBox(), {0, kCount});
  for (const at::Tensor& values : {normal_cdf, uniform}) {
    EXPECT_TRUE(Near(std::get<0>(values.sort()), at::linspace(0, 1, kCount, at::kDouble),
                     1.95 / std::sqrt(kCount)));
  }
}

TEST(DropoutTest, TheGradientHasTheMaskOfTheForward) {
  const at::Tensor x = at::ones({4096}, at::kDouble).requires_grad_();
  const at::Tensor y = Dropout(x, 0.75, {}, Sharding({4096}).LocalBox());
  y.sum().backward();
  EXPECT_TRUE(Equal(x.grad(), y));
  EXPECT_TRUE((y.eq(0) | y.eq(4)).all().item<bool>());
  EXPECT_NEAR(y.mean().item<double>(), 1, 0.1);
}

TEST(DropoutTest, CopiesShareAMaskAndShardsDoNot) {
  RunOnRanks(2, [](World& world) {
    const Group group = world.Everyone();
    const auto masks = [&](const Sharding& sharding) {
      const at::Tensor y = Dropout(at::ones({256}), 0.5, {}, sharding.LocalBox());
      return group.AllGather(y.unsqueeze(0), 0, 2);
    };
    const at::Tensor copies = masks(Sharding({256}, group, Placement::Replicated()));
    const at::Tensor shards = masks(Sharding({512}, group, Placement::Split(0)));
    EXPECT_TRUE(Equal(copies[0], copies[1]));
    EXPECT_FALSE(Equal(shards[0], shards[1]));
    EXPECT_TRUE(
        Equal(shards.flatten(), Dropout(at::ones({512}), 0.5, {}, Sharding({512}).LocalBox())));
  });
}

}  // namespace
}  // namespace tessera
