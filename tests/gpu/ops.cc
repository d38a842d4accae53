// The fast forms on a GPU against their twins, at sizes and strides that take each path.
#include "autograd/ops/ops.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <limits>
#include <tuple>

#include "autograd/matmul.h"
#include "autograd/ops/update.h"
#include "models/layers/loss.h"
#include "parallel/cuda/runtime.h"
#include "tests/platform.h"
#include "tests/twin.h"

namespace tessera {
namespace {

void InEachDtype(const std::function<void(at::ScalarType)>& body) {
  Platforms().front().Run(1, [&](World&) {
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
      ExpectTwinIn(
          dtype,
          [&](const Tensors& t, Kernels k) { return ops::SwiGlu(part(t[0]), part(t[1]), k); },
          values);
      ExpectTwinIn(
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
        ExpectTwinIn(dtype, rotate, {Distinct({3, 45, 5, 2 * half})});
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
      ExpectTwinIn(dtype, statistics, {values});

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
             [&] { ops::SwiGlu(x, x.to(there.device()), Kernels::kFast); },
             [&] { ops::SoftmaxStatistics(x.flatten(0, 2), targets, Kernels::kFast); }}) {
      EXPECT_THAT(ErrorOf(misuse), testing::HasSubstr("tensors on both"));
    }
  });
}

TEST(GpuOps, EmbeddingSumsManyUsesOfARow) {
  InEachDtype([](at::ScalarType dtype) {
    // libtorch has another kernel for more than 3,072.
    for (const int count : {3000, 9000}) {
      const at::Tensor ids = at::arange(count, Here(at::kLong)) % 7 - 2;
      ExpectTwinIn(dtype, [&](const Tensors& t, Kernels k) { return ops::Embedding(t[0], ids, k); },
                   {Distinct({3, 40})});
    }
  });
}

TEST(GpuOps, AttentionWithSharedHeadsAndWithAMask) {
  InEachDtype([](at::ScalarType dtype) {
    for (const auto& [length, width] : {std::pair{131, 64}, {128, 128}, {192, 64}, {9, 10}}) {
      for (const bool masks : {false, true}) {
        const at::Tensor reach = (at::arange(length, Here(at::kLong)) % 50).unsqueeze(0);
        const auto attend = [&](const Tensors& t, Kernels k) {
          return ops::CausalAttention(t[0], t[1], t[2], k,
                                      masks ? ops::AttentionMask(reach, t[0], k) : at::Tensor());
        };
        ExpectTwinIn(dtype, attend,
                     {Distinct({2, length, 6, width}), Distinct({2, length, 2, width}, 1),
                      Distinct({2, length, 2, width}, 2)},
                     2);
      }
    }
  });
}

TEST(GpuOps, MaskedAttentionHasFiniteGradientsWhereAllLogitsAreLow) {
  InEachDtype([](at::ScalarType dtype) {
    for (const int length : {128, 192}) {
      const at::Tensor query = at::ones({1, length, 1, 64}, Here(dtype)).requires_grad_();
      const at::Tensor key = (Distinct(query.sizes()) - 15).to(dtype);
      const at::Tensor reach = at::arange(length, Here(at::kLong)).unsqueeze(0);
      ops::CausalAttention(query, key, Distinct(query.sizes(), 1).to(dtype), Kernels::kFast,
                           ops::AttentionMask(reach, query, Kernels::kFast))
          .backward(Distinct(query.sizes(), 2).to(dtype));
      EXPECT_TRUE(query.grad().isfinite().all().item<bool>()) << length;
    }
  });
}

TEST(GpuOps, TheChunkedLossIsTheWholeOne) {
  InEachDtype([](at::ScalarType dtype) {
    const at::Tensor targets = at::arange(100, Here(at::kLong)) * 7 % 264;
    const auto loss = [&](const Tensors& t, Kernels k) {
      if (k == Kernels::kAten) return at::cross_entropy_loss(at::linear(t[0], t[1]), targets) * 100;
      return ChunkedCrossEntropy(t[0], t[1], targets, 264, Group(), /*chunk=*/37, k).sum;
    };
    ExpectTwinIn(dtype, loss, {Distinct({100, 32}), Distinct({264, 32}, 1) / 6}, 3);
  });
}

TEST(GpuOps, AProductOfFp8CodesIsThatOfTheirValues) {
  Platforms().front().Run(1, [](World&) {
    if (const at::Device device = Here().device();
        device.is_cuda() && !cuda::MultipliesFp8(device)) {
      GTEST_SKIP() << "This GPU has no fp8.";
    }
    const auto product = [](const Tensors& t, Kernels k) {
      return Matmul(t[0], {t[1]}, {.kernels = k, .fp8 = Group()})[0];
    };
    ExpectTwinIn(at::kBFloat16, product, {Distinct({2, 37, 50}), Distinct({19, 50}, 1)}, 2);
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
