// Each fast form against its ATen reference in float64, on every instruction set of this processor.
#include "autograd/ops/ops.h"

#include <ATen/OpMathType.h>
#include <gmock/gmock.h>
#include <hwy/targets.h>
#include <torch/torch.h>

#include <cmath>
#include <limits>
#include <tuple>

#include "autograd/differentiable.h"
#include "autograd/ops/matmul.h"
#include "autograd/ops/update.h"
#include "tests/support/linear_attention_cases.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace tessera {
namespace {

std::vector<int64_t> InstructionSets() {
  std::vector<int64_t> sets;
  for (const int64_t set : {HWY_SSE2, HWY_AVX2, HWY_AVX3, HWY_AVX3_ZEN4}) {
    if ((hwy::SupportedTargets() & set) != 0) sets.push_back(set);
  }
  return sets;
}

class OpsTest : public testing::TestWithParam<std::tuple<int64_t, at::ScalarType>> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(std::get<0>(GetParam())); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  static at::ScalarType Dtype() { return std::get<1>(GetParam()); }

  static void ExpectReference(const Operation& operation, const Tensors& values,
                              double roundings = 1) {
    ExpectReferenceIn(Dtype(), operation, values, roundings);
  }
};

TEST_P(OpsTest, Linear) {
  for (const auto& [rows, in, out] : {std::tuple{5, 37, 19}, {0, 4, 3}, {2, 0, 3}, {2, 4, 0}}) {
    ExpectReference([](const Tensors& t, Kernels k) { return ops::Linear(t[0], t[1], t[2], k); },
                    {Distinct({2, rows, in}), Distinct({out, in}, 1), Distinct({out}, 2)}, 2);
  }
}

TEST_P(OpsTest, DeltaRule) { ExpectDeltaRuleIn(Dtype()); }

TEST_P(OpsTest, CausalConvolution) { ExpectConvolutionIn(Dtype()); }

TEST_P(OpsTest, LinearsThatAreOneProductAndThatAreNot) {
  for (const bool adjacent : {true, false}) {
    const auto gated = [&](const Tensors& t, Kernels k) {
      Tensors weights = t[1].chunk(3);
      if (!adjacent) std::swap(weights[0], weights[2]);
      const Tensors y = ops::Linears(t[0], weights, Tensors(3), k);
      EXPECT_EQ(y[0].is_alias_of(y[2]), adjacent && k == Kernels::kFast);
      const at::Tensor angles = Distinct({7, 3}, 5);
      const at::Tensor turned = ops::Rope(y[2].unflatten(2, {3, 6}), angles.cos(), angles.sin(), k);
      return ops::Glu(Activation::kSilu, y[0], y[1], k) + turned.flatten(2);
    };
    ExpectReference(gated, {Distinct({2, 7, 11}) / 2, Distinct({54, 11}, 1)}, 4);
  }
}

TEST_P(OpsTest, LinearsWithLowRankUpdatesOfSome) {
  for (const int64_t rows : {0, 7}) {
    const auto updated = [](const Tensors& t, Kernels k) {
      return at::cat(ops::Linears(t[0], t[1].chunk(3), Tensors(3), k,
                                  {{t[2], t[3], 0.3}, {}, {t[4], t[5], 0.5}}),
                     -1);
    };
    ExpectReference(updated,
                    {Distinct({2, rows, 11}), Distinct({54, 11}, 1), Distinct({3, 11}, 2),
                     Distinct({18, 3}, 3), Distinct({2, 11}, 4), Distinct({18, 2}, 5)},
                    4);
  }
}

// The sizes cross each kind of block, and leave each width of tile.
TEST_P(OpsTest, ProductsOfAnyLayoutAreExactAndTheSameOnAnyThreads) {
  const int threads = at::get_num_threads();
  for (const auto& [rows, depth, columns] : {std::tuple{1, 1, 1},
                                             {9, 3, 17},
                                             {70, 1201, 81},
                                             {1100, 1026, 33},
                                             {5, 1026, 1500},
                                             {33, 1, 1}}) {
    for (const int layout : {0, 1, 2, 3}) {
      // Small whole numbers have exact sums in float32.
      const auto draw = [&](int64_t m, int64_t n, bool transposed) {
        return transposed ? at::randint(-3, 4, {n, m + 1}, Dtype()).narrow(1, 1, m).t()
                          : at::randint(-3, 4, {m, n}, Dtype());
      };
      const at::Tensor a = draw(rows, depth, layout % 2 == 1);
      const at::Tensor b = draw(depth, columns, layout >= 2);
      if (!ops::MultipliesByKernel(a, Kernels::kFast)) return;
      const at::Tensor bias = draw(1, columns, false)[0];
      const at::Tensor exact = a.to(at::kDouble).mm(b.to(at::kDouble));
      at::set_num_threads(1 + layout);
      const at::Tensor y = at::empty({rows, columns}, Dtype());
      ops::Multiply(y, {{a, b}, {a, b}}, Kernels::kFast, bias);
      EXPECT_TRUE(y.equal((2 * exact + bias).to(Dtype()))) << y.sizes() << layout;
      const at::Tensor sum = at::ones({rows, columns}, at::kFloat);
      ops::Multiply(sum, {{a, b}}, Kernels::kFast, sum);
      EXPECT_TRUE(sum.equal((exact + 1).to(at::kFloat))) << y.sizes() << layout;
      ops::Multiply(y, {{a, b}}, Kernels::kFast);
      EXPECT_TRUE(y.equal(exact.to(Dtype()))) << y.sizes() << layout;
      at::set_num_threads(threads);
    }
  }
}

TEST_P(OpsTest, BatchedMatmulAndTranspose) {
  for (const auto& [rows, depth, columns] : {std::tuple{5, 70, 19}, {67, 1, 1}, {3, 0, 2}}) {
    ExpectReference(
        [](const Tensors& t, Kernels k) {
          return ops::Transpose(ops::BatchedMatmul(t[0].mT(), t[1], k).flatten(0, 1), k);
        },
        {Distinct({2, 3, depth, rows}), Distinct({2, 3, depth, columns}, 1)}, 2);
  }
}

TEST_P(OpsTest, EmbeddingSumsManyUsesOfARowAndSkipsOtherIds) {
  const at::Tensor ids = (at::arange(3000) % 7 - 2).view({3, -1});
  for (const int rows : {3, 9, 0}) {
    ExpectReference([&](const Tensors& t, Kernels k) { return ops::Embedding(t[0], ids, k); },
                    {Distinct({rows, 5})});
  }
  const at::Tensor table = at::ones({1, 1}, Dtype()).requires_grad_();
  ops::Embedding(table, at::zeros({1024}, at::kLong), Kernels::kFast).sum().backward();
  EXPECT_EQ(table.grad().item<double>(), 1024);
}

TEST_P(OpsTest, RmsNorm) {
  for (const auto& [rows, width] : {std::pair{3, 1}, {70, 37}, {300, 256}, {0, 8}}) {
    // The gradient of a single feature is due to epsilon alone, and else all cancellation.
    const double epsilon = width == 1 ? 1 : 1e-5;
    ExpectReference(
        [&](const Tensors& t, Kernels k) { return ops::Norm(t[0], t[1], {}, epsilon, k); },
        {Distinct({rows, 2, width}).transpose(0, 1), Distinct({width}, 1)});
  }
}

TEST_P(OpsTest, AddRmsNormAndLayerNorm) {
  for (const auto& [rows, width] : {std::pair{70, 37}, {130, 64}, {0, 8}}) {
    const Tensors values = {Distinct({rows, width}) + 1, Distinct({rows, width}, 1),
                            Distinct({width}, 2)};
    ExpectReference(
        [](const Tensors& t, Kernels k) {
          const auto [sum, normed] = ops::AddNorm(t[0], t[1], t[2], {}, 1e-5, k);
          return at::cat({sum, normed});
        },
        values, 3);
    ExpectReference(
        [](const Tensors& t, Kernels k) { return ops::Norm(t[0], t[1], t[2], 1e-5, k); },
        {values[0], values[2], Distinct({width}, 3)});
  }
}

TEST_P(OpsTest, Gate) {
  for (const at::Tensor& mask : {at::Tensor(), (at::arange(6) % 2).view({2, 3, 1})}) {
    ExpectReference([&](const Tensors& t, Kernels k) { return ops::Gate(t[0], t[1], mask, k); },
                    {Distinct({2, 3, 37}) * 9, Distinct({3, 2, 37}, 1).transpose(0, 1)});
  }
}

TEST_P(OpsTest, SwiGlu) {
  for (const auto& [count, scale] : {std::pair{1, 1}, {37, 3}, {37, 500}, {70001, 1}, {0, 1}}) {
    ExpectReference(
        [](const Tensors& t, Kernels k) { return ops::Glu(Activation::kSilu, t[0], t[1], k); },
        {Distinct({count}) * scale, Distinct({count}, 1)});
  }
}

TEST_P(OpsTest, GluWithGeluAndWithClamping) {
  for (const Activation activation : {Activation::kGeluTanh, Activation::kClampedSilu}) {
    ExpectReference(
        [&](const Tensors& t, Kernels k) { return ops::Glu(activation, t[0], t[1], k); },
        {Distinct({301}) * 9, Distinct({301}, 1) * 9});
  }
}

TEST_P(OpsTest, Rope) {
  for (const auto& [batch, half] : {std::pair{2, 1}, {2, 19}, {100, 32}, {0, 4}}) {
    const at::Tensor angles = Distinct({5, half}, 1);
    ExpectReference(
        [&](const Tensors& t, Kernels k) { return ops::Rope(t[0], angles.cos(), angles.sin(), k); },
        {Distinct({batch, 5, 3, 2L * half})});
  }
}

TEST_P(OpsTest, RopeOfAPartOfEachHead) {
  const at::Tensor angles = Distinct({5, 3}, 1);
  ExpectReference(
      [&](const Tensors& t, Kernels k) { return ops::Rope(t[0], angles.cos(), angles.sin(), k); },
      {Distinct({2, 5, 3, 44})});
}

TEST_P(OpsTest, QkNormWithRope) {
  for (const auto& [batch, head_dim, half] :
       {std::tuple{2, 38, 19}, {3, 64, 9}, {1, 6, 0}, {0, 8, 4}}) {
    const at::Tensor angles = Distinct({45, half}, 1);
    for (const bool spans_heads : {false, true}) {
      ExpectReference(
          [&](const Tensors& t, Kernels k) {
            const int64_t width = t[0].size(3);
            ops::QkNorm norm{{t[1][0], t[2][0]}, 1e-3};
            if (spans_heads) {
              norm = {{t[1].flatten(), t[2].flatten()},
                      1e-3,
                      at::full({5}, 0.4 / static_cast<double>(width),
                               t[0].options().dtype(at::toOpMathType(t[0].scalar_type())))};
            }
            const at::Tensor on_device = angles.to(t[0].device());
            return at::cat(ops::NormRopeQkv(t[0].split_with_sizes({3, 2, 2}, 2), norm,
                                            on_device.cos(), on_device.sin(), k),
                           2);
          },
          {Distinct({batch, 45, 7, head_dim}), Distinct({3, head_dim}, 1),
           Distinct({2, head_dim}, 2)},
          2);
    }
  }
}

TEST_P(OpsTest, AttentionWithSinks) {
  ExpectReference(
      [](const Tensors& t, Kernels k) {
        return ops::CausalAttention(t[0], t[1], t[2], k, {}, {.sinks = t[3]}).output;
      },
      {Distinct({2, 70, 6, 10}), Distinct({2, 70, 2, 10}, 1), Distinct({2, 70, 2, 10}, 2),
       Distinct({6}, 3) * 3},
      4);
}

TEST_P(OpsTest, CausalAttention) {
  for (const auto& [batch, length, kv_heads, width] :
       {std::tuple{2, 7, 6, 6}, {1, 70, 2, 32}, {1, 131, 1, 50}, {3, 1, 3, 2}, {0, 5, 2, 4}}) {
    ExpectReference(
        [](const Tensors& t, Kernels k) {
          return ops::CausalAttention(t[0], t[1], t[2], k).output;
        },
        {Distinct({batch, length, 6, width}), Distinct({batch, length, kv_heads, width}, 1),
         Distinct({batch, length, kv_heads, width}, 2)},
        2);
  }
}

TEST_P(OpsTest, MaskedAttentionIsThatOfEachExampleAlone) {
  // Long enough that a query finds whole blocks of keys hidden.
  const std::vector<int64_t> lengths = {600, 1, 39};
  const auto attend = [&](const Tensors& t, Kernels kernels) {
    Tensors reaches;
    Tensors alone;
    for (int64_t begin = 0; const int64_t length : lengths) {
      reaches.push_back(at::arange(length));
      alone.push_back(ops::CausalAttention(t[0].narrow(1, begin, length),
                                           t[1].narrow(1, begin, length),
                                           t[2].narrow(1, begin, length), kernels)
                          .output);
      begin += length;
    }
    if (kernels == Kernels::kAten) return at::cat(alone, 1);
    return ops::CausalAttention(t[0], t[1], t[2], kernels,
                                ops::AttentionMask(at::cat(reaches).unsqueeze(0), t[0], kernels))
        .output;
  };
  ExpectReference(
      attend, {Distinct({2, 640, 2, 4}), Distinct({2, 640, 1, 4}, 1), Distinct({2, 640, 1, 4}, 2)},
      2);
}

TEST_P(OpsTest, LineAttention) {
  for (const auto& [lines, length, width] : {std::tuple{35, 5, 3}, {2, 64, 32}, {3, 45, 40}}) {
    const at::Tensor key_bias = Distinct({2, lines, length}, 4).gt(0.5).to(at::kFloat) * -1e9;
    key_bias.select(2, 0).zero_();
    const auto by_columns = [&](int seed) {
      return Distinct({2, length, lines, 2, width}, seed).transpose(1, 2);
    };
    ExpectReference(
        [&](const Tensors& t, Kernels k) {
          return ops::LineAttention(t[0], t[1], t[2], key_bias, t[3], k);
        },
        {by_columns(0), by_columns(1), by_columns(2), Distinct({2, 2, length, length}, 3)});
  }
}

TEST_P(OpsTest, RopeWithATableForEachSample) {
  const at::Tensor angles = Distinct({3, 5, 2}, 7).to(at::kFloat);
  ExpectReference(
      [&](const Tensors& t, Kernels k) { return ops::Rope(t[0], angles.cos(), angles.sin(), k); },
      {Distinct({3, 5, 2, 4})});
}

TEST_P(OpsTest, SoftmaxStatistics) {
  for (const auto& [rows, classes] : {std::pair{9, 1}, {9, 5}, {80, 1001}, {0, 5}, {3, 0}}) {
    const at::Tensor targets = at::arange(rows) - 2;
    ExpectReference(
        [&](const Tensors& t, Kernels k) { return ops::SoftmaxStatistics(t[0], targets, k); },
        {Distinct({rows, classes}) * 3 - 4});
  }
}

TEST_P(OpsTest, LayerNormSumsItsGradientsOverManyRows) {
  const auto run = [](at::ScalarType dtype, Kernels kernels) {
    const Tensors in = {Values({1, 2, 4}).repeat({8192, 1}).to(dtype).requires_grad_(),
                        Values({1, 2, 3}).to(dtype).requires_grad_(),
                        Values({4, 5, 6}).to(dtype).requires_grad_()};
    const at::Tensor y = ops::Norm(in[0], in[1], in[2], 1e-5, kernels);
    y.backward(Values({1, -2, 3}).to(dtype).expand_as(y));
    return at::cat({y[0] / 8, in[0].grad()[0], in[1].grad() / 8192, in[2].grad() / 8192})
        .to(at::kDouble);
  };
  for (const Kernels kernels : {Kernels::kFast, Kernels::kAten}) {
    EXPECT_TRUE(Near(run(Dtype(), kernels), run(at::kDouble, kernels), 0.02));
  }
}

TEST_P(OpsTest, HugeLogitsStayFiniteAndANanSpreads) {
  const at::Tensor targets = at::zeros({1}, at::kLong);
  const auto logsumexp = [&](const std::vector<double>& logits) {
    return ops::SoftmaxStatistics(Values(logits).to(Dtype()).view({1, -1}), targets,
                                  Kernels::kFast)[0][0]
        .item<double>();
  };
  EXPECT_EQ(logsumexp({4096, -4096, -std::numeric_limits<double>::infinity()}), 4096);
  EXPECT_TRUE(std::isnan(logsumexp({1, std::nan(""), 2})));
}

TEST_P(OpsTest, AdamWFollowsTorchAndCanSkipAStep) {
  for (const Kernels kernels : {Kernels::kFast, Kernels::kAten}) {
    SCOPED_TRACE(kernels == Kernels::kFast ? "fast" : "reference");
    const at::Tensor expected = Distinct({70001}).requires_grad_();
    torch::optim::AdamW reference(
        {expected}, torch::optim::AdamWOptions(0.1).betas({0.8, 0.9}).eps(1e-3).weight_decay(0.2));
    const at::Tensor weight = expected.detach().to(at::kFloat);
    const auto pieces = [](const at::Tensor& whole) { return whole.split(50'001); };
    ops::AdamWTensors tensors{
        pieces(weight), {}, pieces(at::zeros_like(weight)), pieces(at::zeros_like(weight))};
    const auto update = [&](int number, const at::Tensor& gradient, bool skip) {
      const ops::AdamWStep step{number,
                                0.1,
                                0.8,
                                0.9,
                                1e-3,
                                0.2,
                                at::scalar_tensor(0.5, at::kDouble),
                                at::scalar_tensor(skip, at::kBool)};
      tensors.gradients = pieces(gradient);
      ops::AdamWUpdate(step, tensors, kernels);
    };
    for (int number = 1; number <= 3; ++number) {
      const at::Tensor gradient = Distinct(weight.sizes(), number).to(at::kFloat);
      expected.mutable_grad() = gradient.to(at::kDouble) * 0.5;
      reference.step();
      update(number, gradient / 0, /*skip=*/true);
      update(number, gradient, /*skip=*/false);
    }
    EXPECT_TRUE(Near(weight, expected, 2e-6));
    const at::Tensor sum = ops::SumOfSquares(pieces(weight), kernels);
    EXPECT_NEAR(sum.item<double>() / expected.square().sum().item<double>(), 1, 1e-6);
  }
}

INSTANTIATE_TEST_SUITE_P(All, OpsTest,
                         testing::Combine(testing::ValuesIn(InstructionSets()),
                                          testing::Values(at::kFloat, at::kBFloat16)),
                         [](const auto& test) {
                           return std::string(hwy::TargetName(std::get<0>(test.param))) +
                                  c10::toString(std::get<1>(test.param));
                         });

}  // namespace
}  // namespace tessera
