// The fast forms on a GPU against their references, at sizes and strides that take each path.
#include "autograd/ops/ops.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <tuple>

#include "autograd/fp8.h"
#include "autograd/matmul.h"
#include "autograd/ops/experts.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/update.h"
#include "autograd/random.h"
#include "models/layers/loss.h"
#include "tests/support/linear_attention_cases.h"
#include "tests/support/platform.h"
#include "tests/support/reference.h"
#include "trainer/job/op_cases.h"
#include "trainer/job/op_check.h"

namespace tessera {
namespace {

// The rehearsal has no GPU.
void OnOneRank(const RankBody& body) {
  const std::vector<Platform> all = Platforms();
  const auto gpu = std::ranges::find_if(all, &Platform::runs_fast_path);
  (gpu != all.end() ? *gpu : all.front()).Run(1, body);
}

void InEachDtype(const std::function<void(at::ScalarType)>& body) {
  OnOneRank([&](World&) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      SCOPED_TRACE(c10::toString(dtype));
      body(dtype);
    }
  });
}

TEST(GpuOps, GatesOfAlignedAndUnalignedViews) {
  InEachDtype([](at::ScalarType dtype) {
    const at::Tensor mask = (at::arange(90, Here()) % 2).view({2, 45, 1});
    for (const auto& [begin, width, scale] :
         {std::tuple{0, 64, 3}, {0, 37, 3}, {1, 64, 3}, {8, 1, 500}, {0, 0, 1}}) {
      const auto part = [&](const at::Tensor& x) { return x.narrow(-1, begin, width); };
      const Tensors values = {Distinct({2, 45, 72}) * scale, Distinct({2, 45, 80}, 1)};
      ExpectReferenceIn(
          dtype,
          [&](const Tensors& t, Kernels k) {
            return ops::Glu(Activation::kSilu, part(t[0]), part(t[1]), k);
          },
          values);
      ExpectReferenceIn(
          dtype,
          [&](const Tensors& t, Kernels k) { return ops::Gate(part(t[0]), part(t[1]), mask, k); },
          values);
    }
  });
}

TEST(GpuOps, RopeOfSomeHeadsBySharedOrOwnTables) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int64_t half : {1, 4, 19, 32}) {
      for (const at::Tensor& angles : {Distinct({45, half}, 1), Distinct({3, 45, half}, 2)}) {
        const auto rotate = [&](const Tensors& t, Kernels k) {
          return ops::Rope(t[0].narrow(2, 1, 3), angles.cos(), angles.sin(), k);
        };
        ExpectReferenceIn(dtype, rotate, {Distinct({3, 45, 5, 2 * half})});
      }
    }
  });
}

TEST(GpuOps, QkNormWithRopeOfAllOrAPartOfEachHead) {
  InEachDtype([](at::ScalarType dtype) {
    for (const auto& [batch, head_dim, half] :
         {std::tuple{2, 16, 8}, {1, 96, 16}, {1, 256, 128}, {1, 32, 0}, {1, 20, 10}}) {
      const at::Tensor angles = Distinct({45, half}, 1);
      for (const bool spans_heads : {false, true}) {
        ExpectReferenceIn(
            dtype,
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
  });
}

TEST(GpuOps, SoftmaxStatisticsAndTheGradientInPlace) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int classes : {1, 8, 1001, 32000}) {
      // The first and last are no class.
      const at::Tensor targets =
          (at::arange(9, Here(at::kLong)) * (classes + 1)).floor_divide(8) - 1;
      const at::Tensor values = Distinct({9, classes}) * 3 - 4;
      const auto statistics = [&](const Tensors& t, Kernels k) {
        return ops::SoftmaxStatistics(t[0], targets, k);
      };
      ExpectReferenceIn(dtype, statistics, {values});

      const at::Tensor logits = values.to(dtype);
      const auto gradient = [&](const at::Tensor& x, at::ScalarType wide, Kernels k) {
        ops::CrossEntropyGradientInPlace(x, targets, statistics({x}, k).select(1, 0),
                                         at::linspace(0, 1, 9, Here(wide)), k);
        return x;
      };
      const at::Tensor exact = gradient(logits.to(at::kDouble), at::kDouble, Kernels::kAten);
      EXPECT_TRUE(Near(gradient(logits, at::kFloat, Kernels::kFast), exact,
                       dtype == at::kFloat ? 2e-6 : 0x1p-8));
    }
  });
}

TEST(GpuOps, HugeLogitsStayFiniteAndANanSpreads) {
  InEachDtype([](at::ScalarType dtype) {
    const auto logsumexp = [&](const std::vector<double>& logits) {
      return ops::SoftmaxStatistics(Values(logits).to(dtype).view({1, -1}),
                                    at::zeros({1}, Here(at::kLong)), Kernels::kFast)[0][0]
          .item<double>();
    };
    EXPECT_EQ(logsumexp({-std::numeric_limits<double>::infinity(), 4096, -4096}), 4096);
    EXPECT_TRUE(std::isnan(logsumexp({1, std::nan(""), 2})));
  });
}

TEST(GpuOps, ATensorOnAnotherDeviceIsRefused) {
  InEachDtype([](at::ScalarType dtype) {
    const at::Tensor x = Distinct({1, 2, 3, 8}).to(dtype);
    const at::TensorOptions there = at::device(x.is_cpu() ? at::kMeta : at::kCPU);
    const at::Tensor table = at::empty({2, 4}, there);
    const at::Tensor targets = at::empty({6}, there.dtype(at::kLong));
    for (const std::function<void()>& misuse : std::vector<std::function<void()>>{
             [&] { ops::Rope(x, table, table, Kernels::kFast); },
             [&] { ops::Glu(Activation::kSilu, x, x.to(there.device()), Kernels::kFast); },
             [&] { ops::SoftmaxStatistics(x.flatten(0, 2), targets, Kernels::kFast); }}) {
      EXPECT_THAT(ErrorOf(misuse), testing::HasSubstr("tensors on both"));
    }
  });
}

TEST(GpuOps, EmbeddingSumsManyUsesOfARow) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int count : {3, 1000}) {
      const at::Tensor ids = at::arange(count, Here(at::kLong)) % 7 - 2;
      ExpectReferenceIn(dtype,
                        [&](const Tensors& t, Kernels k) { return ops::Embedding(t[0], ids, k); },
                        {Distinct({3, 40})});
    }
  });
}

// Calls `body` under each form that the op has here.
void InEachForm(ops::Op op, at::ScalarType dtype, int64_t width,
                const std::function<void()>& body) {
  const BackwardOnThisThread here;
  for (const ops::Form form : ops::FormsOf(op, {Here().device(), dtype, width})) {
    if (form == ops::Form::kReference) continue;
    SCOPED_TRACE(NameOf(form));
    const ops::ForcedForm forced(op, form);
    body();
  }
}

TEST(GpuOps, DeltaRule) {
  InEachDtype([](at::ScalarType dtype) {
    InEachForm(ops::Op::kDeltaRule, dtype, /*width=*/128, [&] { ExpectDeltaRuleIn(dtype); });
  });
}

TEST(GpuOps, CausalConvolution) { InEachDtype(ExpectConvolutionIn); }

TEST(GpuOps, EveryFormPassesTheCheckOfStartUp) {
  InEachDtype([](at::ScalarType dtype) {
    for (int number = 0; number < ops::kOpCount; ++number) {
      const auto op = static_cast<ops::Op>(number);
      const Trial trial{{op, 32}, Here().device(), DtypeFor(op, dtype)};
      for (const ops::Form form : trial.Forms()) {
        EXPECT_EQ(trial.Error(form).status(), absl::OkStatus())
            << NameOf(op) << " by " << NameOf(form);
      }
    }
  });
}

TEST(GpuOps, AttentionWithSharedHeadsInDocumentsWindowsAndMasks) {
  InEachDtype([](at::ScalarType dtype) {
    for (const auto& [length, width] : {std::pair{131, 64}, {192, 128}, {9, 10}}) {
      const Tensors values = {Distinct({2, length, 6, width}), Distinct({2, length, 2, width}, 1),
                              Distinct({2, length, 2, width}, 2)};
      const auto expect =
          [&](ops::Op op, const std::function<ops::Visibility(const at::Tensor&, Kernels)>& seen) {
            const auto attend = [&](const Tensors& t, Kernels k) {
              return ops::CausalAttention(t[0], t[1], t[2], k, seen(t[0], k)).output;
            };
            InEachForm(op, dtype, width, [&] { ExpectReferenceIn(dtype, attend, values, 2); });
          };
      expect(ops::Op::kAttention, [](const at::Tensor&, Kernels) { return ops::Visibility(); });
      // The rows' documents differ. The last positions do not count up, and so need a mask.
      const at::Tensor packed = at::arange(length) % at::tensor({50, 7}, at::kLong).unsqueeze(1);
      for (const auto& [positions, window] :
           {std::pair{packed, length}, {packed, 5}, {at::Tensor(), 5}, {packed * 2, length}}) {
        expect(ops::Op::kLocalAttention, [&](const at::Tensor& like, Kernels k) {
          return ops::Visibility::Of({positions}, length, window, like, width, k);
        });
      }
    }
  });
}

TEST(GpuOps, AttentionTakesAScaleAndAValueWidthAndGivesTheLogSumExp) {
  InEachDtype([](at::ScalarType dtype) {
    const Tensors values = {Distinct({2, 70, 4, 24}), Distinct({2, 70, 2, 24}, 1),
                            Distinct({2, 70, 2, 16}, 2)};
    for (const ops::Op op : {ops::Op::kAttention, ops::Op::kLocalAttention}) {
      const at::Tensor positions =
          op == ops::Op::kAttention ? at::Tensor() : (at::arange(140) % 35).view({2, 70});
      const auto attend = [&](const Tensors& t, Kernels k) {
        return ops::CausalAttention(t[0], t[1], t[2], k,
                                    ops::Visibility::Of({positions}, 70, 70, t[0], 24, k),
                                    {.scale = 0.1, .wants_logsumexp = true});
      };
      const auto logsumexp = [&](at::ScalarType type, Kernels k) {
        Tensors rounded;
        for (const at::Tensor& x : values) rounded.push_back(x.to(at::kBFloat16).to(type));
        return attend(rounded, k).logsumexp;
      };
      InEachForm(op, dtype, 24, [&] {
        ExpectReferenceIn(
            dtype, [&](const Tensors& t, Kernels k) { return attend(t, k).output; }, values, 2);
        EXPECT_TRUE(
            Near(logsumexp(dtype, Kernels::kFast), logsumexp(at::kDouble, Kernels::kAten), 1e-4));
      });
    }
  });
}

TEST(GpuOps, PaddingIsFewDocuments) {
  OnOneRank([](World&) {
    const at::Tensor like = at::empty({0}, Here(at::kBFloat16));
    if (ops::CapabilityOf(like.device()) < 80) GTEST_SKIP() << "It has no FlashAttention.";
    const at::Tensor index = at::arange(310).unsqueeze(0);
    const ops::Visibility seen = ops::Visibility::Of({index * index.lt(10), index.ge(10)}, 310, 310,
                                                     like, 64, Kernels::kFast);
    EXPECT_TRUE(Equal(seen.offsets, at::tensor({0, 10, 138, 266, 310}, at::kInt)));
    EXPECT_EQ(seen.longest, 128);
    // A document may begin with a token like padding.
    const at::Tensor positions = at::tensor({0, 1, 0, 0, 0, 1, 0}, at::kLong).unsqueeze(0);
    EXPECT_TRUE(Equal(
        ops::Visibility::Of({positions, positions.eq(0)}, 7, 7, like, 64, Kernels::kFast).offsets,
        at::tensor({0, 2, 4, 6, 7}, at::kInt)));
    // Padding that may not be merged would take gigabytes as documents.
    const at::Tensor zeros = at::zeros({32, 64}, at::kLong);
    EXPECT_TRUE(ops::Visibility::Of({zeros}, 64, 64, like, 64, Kernels::kFast).mask.defined());
  });
}

TEST(GpuOps, LineAttentionAlongRowsAndColumnsWithALineAllMasked) {
  OnOneRank([](World&) {
    for (const auto& [length, width, is_across] :
         {std::tuple{33, 32, false}, {64, 8, true}, {5, 24, true}}) {
      const at::Tensor hidden = at::arange(4 * length, Here(at::kLong)).view({2, 2, length});
      const at::Tensor key_bias = (hidden % 3).eq(1).to(at::kFloat) * -1e9;
      const auto lines = [&](const at::Tensor& qkv, int part) {
        const at::Tensor heads = qkv.select(3, part);
        return is_across ? heads.transpose(1, 2) : heads;
      };
      const auto attend = [&](const Tensors& t, Kernels k, const at::Tensor& keys) {
        return ops::LineAttention(lines(t[0], 0), lines(t[0], 1), lines(t[0], 2), keys,
                                  t.size() > 1 ? t[1] : at::Tensor(), k);
      };
      const at::Tensor qkv =
          Distinct({2, is_across ? length : 2, is_across ? 2 : length, 3, 2, width});
      ExpectReferenceIn(
          at::kBFloat16, [&](const Tensors& t, Kernels k) { return attend(t, k, key_bias); },
          {qkv, Distinct({2, 2, length, length}, 1)}, 2);
      ExpectReferenceIn(
          at::kBFloat16, [&](const Tensors& t, Kernels k) { return attend(t, k, {}); }, {qkv}, 2);

      const at::Tensor leaf = qkv.to(at::kBFloat16).requires_grad_();
      attend({leaf}, Kernels::kFast, at::full_like(key_bias, -1e9)).sum().backward();
      EXPECT_TRUE(leaf.grad().isfinite().all().item<bool>());
    }
  });
}

TEST(GpuOps, NormsOfEachTeamSize) {
  InEachDtype([](at::ScalarType dtype) {
    if (Here().device().is_cpu()) GTEST_SKIP() << "Teams are of a GPU's threads.";
    for (const auto& [rows, width] :
         {std::pair{300, 8}, {70, 128}, {9, 576}, {3, 4104}, {2, 8192}}) {
      const Tensors values = {Distinct({rows, width}) + 3, Distinct({width}, 1),
                              Distinct({width}, 2), Distinct({rows, width}, 3)};
      const auto normalize = [](const Tensors& t, Kernels k) {
        // Whole numbers, so that the sum is not rounded.
        const auto whole = [](const at::Tensor& x) { return x + ((x * 4).round() - x).detach(); };
        const auto [sum, normed] = ops::AddNorm(whole(t[0]), whole(t[3]), t[1],
                                                t.size() > 4 ? at::Tensor() : t[2], 1e-5, k);
        return at::stack({sum / 16, normed});
      };
      ExpectReferenceIn(dtype, normalize, values);
      ExpectReferenceIn(
          dtype, [](const Tensors& t, Kernels k) { return ops::Norm(t[0], t[1], {}, 1e-5, k); },
          {values[0], values[1]});
    }
  });
}

TEST(GpuOps, ANanStillChoosesExpertsThatExist) {
  OnOneRank([](World&) {
    const ops::Routing routing =
        ops::Route(at::full({2, 5}, NAN, Here(at::kFloat)), 3, {}, Kernels::kFast);
    EXPECT_TRUE((routing.choices.ge(0) & routing.choices.lt(5)).all().item<bool>());
    EXPECT_TRUE(routing.gates.isnan().all().item<bool>());
  });
}

TEST(GpuOps, Fp8CodesAndRandomNumbersHaveTheCpusBits) {
  InEachDtype([](at::ScalarType dtype) {
    const at::Tensor wide = (Distinct({72, 200}) * (Distinct({72, 200}, 1) * 4).exp()).to(dtype);
    for (const at::Tensor& x : {wide, wide.narrow(1, 8, 136), wide.narrow(1, 3, 37)}) {
      for (const at::ScalarType format : {fp8::kValues, fp8::kGradients}) {
        const auto encode = [&](const at::Tensor& t) {
          return fp8::QuantizeWithTranspose(t, fp8::Scales(fp8::AbsMax({t}), format)[0], format);
        };
        const auto [quantized, other_order] = encode(x);
        EXPECT_TRUE(Equal(quantized, encode(x.cpu()).first));
        EXPECT_TRUE(!other_order.defined() || Equal(other_order, quantized));
      }
    }
    EXPECT_TRUE(fp8::AbsMax({wide.clone().index_fill_(1, at::ones({1}, Here(at::kLong)), NAN)})
                    .isnan()
                    .item<bool>());

    const Box box{{9, 99}, {{2, 7}, {3, 90}}};
    const RandomKey key{7, "a", 5, at::scalar_tensor(6, Here(at::kLong))};
    const RandomKey same{7, "a", Here().device().is_cpu() ? 5U : 6U};
    EXPECT_TRUE(Equal(RandomNormal(key, box, {3, 400}, Here().device()),
                      RandomNormal(same, box, {3, 400})));
  });
}

TEST(GpuOps, AttentionHasFiniteGradientsWhereAllLogitsAreLow) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int length : {128, 192}) {
      const at::Tensor query = at::ones({1, length, 1, 64}, Here(dtype)).requires_grad_();
      const at::Tensor key = (Distinct(query.sizes()) - 15).to(dtype);
      const at::Tensor reach = at::arange(length, Here(at::kLong)).unsqueeze(0);
      for (const at::Tensor& mask :
           {ops::AttentionMask(reach, query, Kernels::kFast), at::Tensor()}) {
        ops::CausalAttention(query, key, Distinct(query.sizes(), 1).to(dtype), Kernels::kFast, mask)
            .output.backward(Distinct(query.sizes(), 2).to(dtype));
      }
      EXPECT_TRUE(query.grad().isfinite().all().item<bool>()) << length;
    }
  });
}

TEST(GpuOps, TheChunkedLossIsTheWholeOne) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int classes : {264, 259}) {
      const at::Tensor ids = at::arange(100, Here(at::kLong)) * 7 % classes;
      const at::Tensor targets = ids.masked_fill((ids % 5).eq(0), kIgnoredTarget);
      const auto loss = [&](const Tensors& t, Kernels k) {
        if (k == Kernels::kAten)
          return at::cross_entropy_loss(at::linear(t[0], t[1]), targets, {}, at::Reduction::Sum);
        return ChunkedCrossEntropy(t[0], t[1], targets, classes, Group(), /*chunk=*/37, k).sum;
      };
      ExpectReferenceIn(dtype, loss, {Distinct({100, 32}), Distinct({classes, 32}, 1) / 6}, 3);
    }
  });
}

TEST(GpuOps, AProductOfFp8CodesIsThatOfTheirValues) {
  OnOneRank([](World&) {
    if (const int capability = ops::CapabilityOf(Here().device());
        capability > 0 && capability < 89) {
      GTEST_SKIP() << "This GPU has no fp8.";
    }
    const auto product = [](const Tensors& t, Kernels k) {
      return Matmul(t[0], {t[1]}, {.kernels = k, .fp8 = Group()})[0];
    };
    ExpectReferenceIn(at::kBFloat16, product, {Distinct({2, 37, 50}), Distinct({19, 50}, 1)}, 2);
  });
}

TEST(GpuOps, AdamWClipsAndSkips) {
  InEachDtype([](at::ScalarType dtype) {
    const auto train = [&](at::ScalarType wide, Kernels kernels) {
      const at::Tensor weight = Distinct({70001}).to(wide);
      const auto pieces = [](const at::Tensor& whole) { return whole.split({50'000, 1, 20'000}); };
      ops::AdamWTensors tensors{
          pieces(weight), {}, pieces(at::zeros_like(weight)), pieces(at::zeros_like(weight))};
      for (int number = 1; number <= 3; ++number) {
        for (const bool skip : {true, false}) {
          const at::Tensor gradient = Distinct(weight.sizes(), number).to(dtype) / (skip ? 0 : 1);
          tensors.gradients = pieces(wide == at::kDouble ? gradient.to(wide) : gradient);
          const at::Tensor norm = ops::SumOfSquares(tensors.gradients, kernels).sqrt();
          ops::AdamWUpdate({number, 0.1, 0.8, 0.9, 1e-3, 0.2, ops::ClipFactor(norm, 100),
                            at::scalar_tensor(skip, Here(at::kBool))},
                           tensors, kernels);
        }
      }
      return weight;
    };
    EXPECT_TRUE(Near(train(at::kFloat, Kernels::kFast), train(at::kDouble, Kernels::kAten), 2e-6));
  });
}

}  // namespace
}  // namespace tessera
