// The layers over grids, each alone. The Evoformer's tests hold them together against OpenFold.
#include "models/layers/grid.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "autograd/axial.h"
#include "autograd/redistribute.h"
#include "models/layers/axial_attention.h"
#include "models/layers/outer_product_mean.h"
#include "models/layers/shared_dropout.h"
#include "models/layers/triangle.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

at::Tensor Grid(const std::vector<double>& values, int64_t rows) {
  return Values(values).view({1, rows, -1, 1});
}

// Lines of 150 have enough logits to take several chunks.
TEST(LineAttentionTest, ItIsLibtorchsAttentionInChunks) {
  for (const auto& [dtype, tolerance] : {std::pair{at::kDouble, 1e-11}, {at::kFloat, 1e-4}}) {
    const at::Tensor key_bias = Distinct({2, 5, 150}, 9).gt(0.5).to(dtype) * -1e9;
    const auto run = [&](const auto& attend) {
      Tensors in;
      for (int i = 0; i < 3; ++i) {
        in.push_back(Distinct({2, 150, 5, 2, 3}, i).to(dtype).requires_grad_());
      }
      in.push_back(Distinct({2, 2, 150, 150}, 3).to(dtype).requires_grad_());
      const at::Tensor y =
          attend(in[0].transpose(1, 2), in[1].transpose(1, 2), in[2].transpose(1, 2), in[3]);
      y.backward(Distinct(y.sizes(), 4).to(dtype));
      Tensors all = {y.detach().flatten()};
      for (const at::Tensor& x : in) all.push_back(x.grad().flatten());
      return at::cat(all);
    };
    const at::Tensor wanted = run(
        [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& bias) {
          return at::scaled_dot_product_attention(
                     q.transpose(2, 3), k.transpose(2, 3), v.transpose(2, 3),
                     bias.unsqueeze(1) + key_bias.unsqueeze(2).unsqueeze(2))
              .transpose(2, 3);
        });
    for (const Kernels kernels : {Kernels::kFast, Kernels::kAten}) {
      EXPECT_TRUE(Near(run([&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                               const at::Tensor& bias) {
                         return ops::LineAttention(q, k, v, key_bias, bias, kernels);
                       }),
                       wanted, tolerance));
    }
  }
}

// Notes the largest block that this thread allocates.
class LargestBlock : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void*, int64_t size, size_t, size_t, c10::Device) override {
    bytes = std::max(bytes, size);
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t bytes = 0;
};

TEST(LineAttentionTest, TheCubicLogitsAreNeverHeld) {
  constexpr int64_t kLength = 256;
  const at::Tensor x = Distinct({1, kLength, kLength, 1, 2}).to(at::kFloat).requires_grad_();
  const at::Tensor bias = Distinct({1, 1, kLength, kLength}).to(at::kFloat).requires_grad_();
  const auto largest = std::make_shared<LargestBlock>();
  {
    const c10::DebugInfoGuard report(c10::DebugInfoKind::PROFILER_STATE, largest);
    ops::LineAttention(x, x, x, {}, bias, Kernels::kFast).sum().backward();
  }
  EXPECT_GE(largest->bytes, x.nbytes());
  EXPECT_LE(largest->bytes, x.nbytes() * at::get_num_threads());
}

TEST(AxialAttentionTest, AnyShardingOfAnyGridGivesTheSame) {
  for (const auto within : {AxialAttention::kRows, AxialAttention::kColumns}) {
    const auto run = [&](const Axial& axial, const Group& tensor, int64_t split_dim) {
      const auto layer =
          std::make_shared<AxialAttention>(within, AxialAttentionSizes{5, 2, 3}, tensor);
      InitializeParameters(*layer, 1, Here());
      const int64_t length = within == AxialAttention::kRows ? 7 : 2;
      const Tensors wholes = {Distinct({2, 2, 7, 5}).requires_grad_(),
                              Distinct({2, length, length, 2}, 1).requires_grad_()};
      const at::Tensor mask = Distinct({2, 2, 7}, 2).gt(-0.5);
      mask[0][1] = false;
      const auto held = [&](const at::Tensor& whole, Placement placement) {
        return Sharding(whole.sizes().vec(),
                        {{axial.group(), placement}, {tensor, Placement::Replicated()}});
      };
      const auto part = [&](const at::Tensor& whole) {
        return Redistribute(whole, held(whole, {}), held(whole, Placement::Split(split_dim)));
      };
      const Sharding split = held(wholes[0], Placement::Split(split_dim));
      const at::Tensor x = part(wholes[0]);
      const PairBias bias{part(wholes[1]), held(wholes[1], Placement::Split(split_dim))};
      const at::Tensor y =
          Redistribute(layer->forward(x, split, mask, bias), split, held(wholes[0], {}));
      y.backward(Distinct(y.sizes(), 3));
      Tensors all = {y.detach().flatten(), wholes[0].grad().flatten(), wholes[1].grad().flatten()};
      for (const Parameter& parameter : ListParameters(*layer)) {
        all.push_back(parameter.sharding.Whole(parameter.tensor.grad()).flatten());
      }
      return at::cat(all);
    };
    RunOnRanks(6, [&](World& world) {
      const Layout layout = Layout::Create({.tensor_degree = 2, .axial_degree = 3}, 6).value();
      const Group tensor = world.GroupAlong(layout.mesh(), {Layout::kTensor});
      for (const int64_t dim : {0, 1, 2}) {
        EXPECT_TRUE(Near(run(Axial::Of(world, layout), tensor, dim), run({}, {}, dim), 1e-10));
      }
    });
  }
}

TEST(AxialAttentionTest, APositionSeesOnlyTheUnmaskedOnesOfItsOwnLine) {
  const auto layer =
      std::make_shared<AxialAttention>(AxialAttention::kColumns, AxialAttentionSizes{4, 2, 2});
  InitializeParameters(*layer, 1, Here());
  const at::Tensor x = Distinct({1, 3, 2, 4}).requires_grad_();
  layer->forward(x, Sharding(x.sizes().vec()), Grid({1, 1, 1, 1, 1, 0}, 3).squeeze(-1))[0][0][1]
      .sum()
      .backward();
  EXPECT_TRUE(
      Equal(x.grad().abs().sum(-1, /*keepdim=*/true).gt(0), Grid({0, 1, 0, 1, 0, 0}, 3).gt(0)));
  EXPECT_EQ(layer->forward(x).sizes(), x.sizes());
}

TEST(TriangleTest, ProductsSumOverTheRightIndex) {
  for (const int ranks : {1, 2}) {
    RunOnRanks(ranks, [](World& world) {
      const Axial axial = Axial::OfConsecutive(world, world.size());
      const auto product = [](AxialAttention::Within through, const Sharding& held) {
        return held.Whole(TriangleProduct(through, held.LocalPart(Grid({1, 2, 3, 4}, 2)),
                                          held.LocalPart(Grid({5, 6, 7, 8}, 2)), held));
      };
      EXPECT_TRUE(Equal(product(AxialAttention::kRows, axial.ByRows({1, 2, 2, 1})),
                        Grid({17, 23, 39, 53}, 2)));
      EXPECT_TRUE(Equal(product(AxialAttention::kColumns, axial.ByColumns({1, 2, 2, 1})),
                        Grid({26, 30, 38, 44}, 2)));
      if (world.size() == 1) return;
      EXPECT_THAT(ErrorOf([&] { product(AxialAttention::kColumns, axial.ByRows({1, 2, 2, 1})); }),
                  testing::HasSubstr("Split the columns instead"));
    });
  }
}

TEST(OuterProductMeanTest, PaddingIsNotCounted) {
  RunOnRanks(2, [](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 2);
    const auto layer = std::make_shared<OuterProductMean>(2, 1, 1);
    InitializeParameters(*layer, 1, Here());
    for (const Parameter& parameter : ListParameters(*layer)) {
      const bool is_one = parameter.name == "linear_1.bias" || parameter.name == "linear_2.bias" ||
                          parameter.name == "linear_out.weight";
      parameter.tensor.detach().fill_(is_one ? 1 : 0);
    }
    const at::Tensor mask = at::ones({1, 4, 5}, Here());
    mask[0][3] = 0;
    const Sharding held = axial.ByColumns({1, 4, 5, 2});
    const at::Tensor y =
        axial.ByRows({1, 5, 5, 1})
            .Whole(layer->forward(held.LocalPart(Distinct({1, 4, 5, 2})), held, mask));
    EXPECT_TRUE(Near(y, at::full_like(y, 3 / 3.001)));
  });
}

TEST(SharedDropoutTest, AllRowsShareAMaskWhicheverRankHoldsThem) {
  RunOnRanks(2, [](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 2);
    const at::Tensor ones = at::ones({2, 5, 7, 16}, Here());
    const auto drop = [&](const Sharding& held) {
      return held.Whole(
          SharedDropout(held.LocalPart(ones), kRowDim, 0.5, {1, "site"}, held.LocalBox()));
    };
    const at::Tensor y = drop(Sharding(ones.sizes().vec()));
    EXPECT_TRUE(Equal(y, y.narrow(kRowDim, 0, 1).expand_as(y)));
    EXPECT_FALSE(Equal(y, y.narrow(kColumnDim, 0, 1).expand_as(y)));
    EXPECT_NEAR(y.mean().item<double>(), 1, 0.25);
    EXPECT_TRUE(Equal(drop(axial.ByRows(ones.sizes())), y));
    EXPECT_TRUE(Equal(drop(axial.ByColumns(ones.sizes())), y));
  });
}

}  // namespace
}  // namespace tessera
