#include "autograd/matmul.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <vector>

#include "autograd/fp8.h"
#include "parallel/in_pieces.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;
using testing::HasSubstr;

at::Tensor Leaf(const at::Tensor& x) { return x.detach().clone().requires_grad_(); }

// Against plain ATen on whole tensors. Some ranks have no tokens, and some no hidden features.
void CheckFeedForward(const Group& group, at::IntArrayRef shape, int64_t dim, int64_t hidden,
                      at::ScalarType dtype, double tolerance) {
  const Tensors whole = {Leaf(Distinct(shape)), Leaf(Distinct({hidden, 4}, 1) / 2),
                         Leaf(Distinct({hidden, 4}, 2) / 2), Leaf(Distinct({4, hidden}, 3) / 2)};
  const at::Tensor dy = Distinct(shape, 4);
  const at::Tensor wanted =
      at::linear(at::linear(whole[0], whole[1]).sin() + at::linear(whole[0], whole[2]), whole[3]);
  const Tensors wanted_gradients = torch::autograd::grad({wanted}, whole, {dy});

  const std::vector<int64_t> dims = {dim, 0, 0, 1};
  Tensors own;
  for (size_t i = 0; i < dims.size(); ++i) {
    own.push_back(Leaf(group.LocalSlice(whole[i], dims[i]).to(dtype)));
  }
  const Tensors both = GatherMatmul(own[0], {own[1], own[2]}, dim, whole[0].size(dim), group);
  const at::Tensor y = MatmulReduceScatter(both[0].sin() + both[1], own[3], dim, group);
  EXPECT_TRUE(Near(y, group.LocalSlice(wanted, dim), tolerance));
  const Tensors gradients = torch::autograd::grad({y}, own, {group.LocalSlice(dy, dim).to(dtype)});
  for (size_t i = 0; i < dims.size(); ++i) {
    EXPECT_TRUE(Near(gradients[i], group.LocalSlice(wanted_gradients[i], dims[i]), tolerance)) << i;
  }
}

TEST(MatmulTest, ProductsInPiecesGiveTheValuesAndGradientsOfWholeOnes) {
  for (const WorldOptions& options : {kChecked, kUnchecked}) {
    for (const int ranks : {1, 2, 3, 4}) {
      RunOnRanks(ranks, options, [](World& world) {
        CheckFeedForward(world.Everyone(), {2, 11, 4}, 1, 7, at::kDouble, 1e-12);
        CheckFeedForward(world.Everyone(), {2, 4}, 0, 2, at::kDouble, 1e-12);
        CheckFeedForward(world.Everyone(), {2, 3, 5, 4}, -2, 5, at::kFloat, 1e-4);
        CheckFeedForward(world.Everyone(), {0, 5, 4}, 1, 5, at::kFloat, 0);
        CheckFeedForward(world.Everyone(), {1, 5, 4}, 1, 5, at::kBFloat16, 0.1);
      });
    }
  }
}

TEST(MatmulTest, OnOneHostAPieceIsReadWhereItsOwnerWroteIt) {
  RunOnRanks(2, kUnchecked, [](World& world) {
    const Group group = world.Everyone();
    const void* const peers = group.SharedBuffers(64).at(1 - group.rank()).data_ptr();
    group.Barrier();
    std::vector<const void*> places;  // A member's two buffers take turns.
    for (int turn = 0; turn < 2; ++turn) {
      GatherInPieces(group, Values({1}), 0, 2,
                     [&](Range, const at::Tensor& piece) { places.push_back(piece.data_ptr()); });
    }
    EXPECT_EQ(places.at(3), peers);
  });
}

TEST(MatmulTest, MistakesGetClearErrors) {
  const at::Tensor x = Distinct({2, 3});
  EXPECT_THAT(ErrorOf([&] { GatherMatmul(x, {x}, -1, 3, {}); }), HasSubstr("over which it sums"));
  EXPECT_THAT(ErrorOf([&] { GatherMatmul(x, {x}, 0, 5, {}); }), HasSubstr("should hold 5"));
  EXPECT_THAT(ErrorOf([&] { MatmulReduceScatter(x, x.t(), 0, {}); }), HasSubstr("does not fit"));
}

TEST(Fp8Test, AScaleIsTheLeastPowerOfTwoThatFits) {
  const at::Tensor largest = Values({448, 448.001, 224, 225, 1, 57344}).to(at::kFloat);
  EXPECT_TRUE(Near(fp8::Scales(largest, fp8::kValues), Values({1, 2, 0.5, 1, 0x1p-8, 128}), 0));
  EXPECT_TRUE(Near(fp8::Scales(largest, fp8::kGradients)[5], Values({1})[0], 0));
}

// E4M3 has 3 bits after the point and E5M2 has 2. A tie goes to the even code.
TEST(Fp8Test, ValuesAndGradientsAreThoseOfTheRoundedFactors) {
  for (const Kernels kernels : {Kernels::kFast, Kernels::kAten}) {
    for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16}) {
      const at::Tensor x = Leaf(Values({17, 1.1}).to(dtype) * 1024);  // As 16 and 1.125.
      const at::Tensor weight =
          Leaf(Values({1, 7.8}).view({1, 2}).to(dtype) / 1024);  // As 1 and 8.
      const at::Tensor y = Matmul(x, {weight}, {kernels, Group()})[0];
      EXPECT_TRUE(Equal(y, Values({25}).to(dtype)));
      y.backward(Values({1.2}).to(dtype));  // As 1.25.
      EXPECT_TRUE(Near(x.grad() * 1024, Values({1.25, 10}), 0));
      EXPECT_TRUE(Near(weight.grad()[0] / 1024, Values({20, 1.40625}), 0));
    }
  }
}

TEST(Fp8Test, AScaleSpansAllRanksParts) {
  RunOnRanks(2, [](World& world) {
    const at::Tensor x = Values({world.rank() == 0 ? 1.0 : 0x1p30});
    const at::Tensor y = Matmul(x, {Values({1}).view({1, 1})}, {.fp8 = world.Everyone()})[0];
    EXPECT_TRUE(Equal(y, world.rank() == 0 ? Values({0}) : x));
  });
}

TEST(Fp8Test, ZerosStayZerosAndWhatIsNotFiniteStaysSo) {
  const auto times_one = [](double value) {
    return Matmul(Values({value, 0}).to(at::kFloat), {at::ones({1, 2})}, {.fp8 = Group()})[0];
  };
  EXPECT_TRUE(Near(times_one(0), Values({0}), 0));
  for (const double value : {INFINITY, NAN}) EXPECT_FALSE(times_one(value).isfinite().item<bool>());
}

}  // namespace
}  // namespace tessera
