// The kernels' own source on a CPU, with a thread for each of a block's, against the ATen twins.
#include <ATen/ATen.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <functional>
#include <limits>
#include <thread>
#include <tuple>
#include <vector>

#include "autograd/ops/kernel_args.h"
#include "autograd/ops/update.h"
#include "tests/ranks.h"
#include "tests/twin.h"

// The kernels go into a namespace of their own, as the library has the real ones.
#define gpu emulated

// NOLINTBEGIN: the names are CUDA's.
namespace tessera::emulated {
thread_local uint3 blockIdx;
thread_local uint3 threadIdx;
thread_local std::barrier<>* block;
void __syncthreads() { block->arrive_and_wait(); }
}  // namespace tessera::emulated
#undef __shared__
#define __shared__ static
// NOLINTEND

#include "autograd/cuda/adamw.cu"
#include "autograd/cuda/draw.cu"
#include "autograd/cuda/gate.cu"
#include "autograd/cuda/rope.cu"
#include "autograd/cuda/softmax.cu"

namespace tessera::gpu {

template <typename Arguments>
void Run(void (*kernel)(Arguments), int64_t threads, cudaStream_t /*stream*/, const Arguments& k) {
  std::barrier<> barrier(kThreads);
  std::vector<std::jthread> members;
  members.reserve(kThreads);
  for (unsigned member = 0; member < kThreads; ++member) {
    members.emplace_back([&, member] {
      threadIdx.x = member;
      block = &barrier;
      for (blockIdx.x = 0; blockIdx.x < CeilDiv(threads, kThreads); ++blockIdx.x) {
        kernel(k);
        barrier.arrive_and_wait();
      }
    });
  }
}

namespace {

using ops::MatrixOf;

// It shows an element that no thread writes.
at::Tensor Unwritten(const at::Tensor& like) { return at::full(like.sizes(), NAN, like.options()); }

class KernelsTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  static void ExpectTwin(const std::function<at::Tensor(const Tensors&)>& kernel,
                         const std::function<at::Tensor(const Tensors&)>& twin,
                         const Tensors& values) {
    ExpectTwinIn(
        GetParam(),
        [&](const Tensors& t, Kernels k) { return k == Kernels::kFast ? kernel(t) : twin(t); },
        values);
  }
};

at::Tensor Gated(const at::Tensor& gate, const at::Tensor& values, const at::Tensor& scales) {
  const GatedRows rows{!scales.defined(), MatrixOf(gate), MatrixOf(values),
                       scales.defined() ? scales.data_ptr<float>() : nullptr};
  const at::Tensor y = Unwritten(gate);
  Start(Gate{rows, MatrixOf(y)}, nullptr);
  return Differentiable("Gate", {gate, values}, {y}, {gate, values}, [=](const Backward& in) {
    const at::Tensor dy = in.grads[0].contiguous();
    Tensors grads = {Unwritten(dy), Unwritten(dy)};
    Start(GateBackward{rows, MatrixOf(dy), MatrixOf(grads[0]), MatrixOf(grads[1])}, nullptr);
    return grads;
  })[0];
}

TEST_P(KernelsTest, GatesOfAlignedAndUnalignedViews) {
  const at::Tensor mask = (at::arange(45) % 2).to(at::kFloat).unsqueeze(1);
  for (const auto& [begin, width, scale] :
       {std::tuple{0, 64, 3}, {0, 37, 3}, {1, 64, 3}, {8, 1, 500}}) {
    const auto part = [&](const at::Tensor& x) { return x.narrow(1, begin, width); };
    const Tensors values = {Distinct({45, 72}) * scale, Distinct({45, 80}, 1)};
    ExpectTwin([&](const Tensors& t) { return Gated(part(t[0]), part(t[1]), {}); },
               [&](const Tensors& t) { return at::silu(part(t[0])) * part(t[1]); }, values);
    ExpectTwin([&](const Tensors& t) { return Gated(part(t[0]), part(t[1]), mask); },
               [&](const Tensors& t) { return part(t[0]).sigmoid() * part(t[1]) * mask; }, values);
  }
}

TEST_P(KernelsTest, RopeOfSomeHeadsBySharedOrOwnTables) {
  for (const int64_t half : {1, 4, 19, 32}) {
    for (const at::Tensor& angles : {Distinct({9, half}, 1), Distinct({3, 9, half}, 2)}) {
      const at::Tensor cos = angles.cos().to(at::kFloat);
      const at::Tensor sin = angles.sin().to(at::kFloat);
      const auto rotate = [&](const at::Tensor& x, float direction) {
        const at::Tensor y = Unwritten(x);
        Start(Rope{MatrixOf(x.view({27, -1})), cos.data_ptr<float>(), sin.data_ptr<float>(),
                   cos.numel() / half, half, direction, MatrixOf(y.view({27, -1}))},
              nullptr);
        return y;
      };
      const auto back = [&](const Backward& in) { return Tensors{rotate(in.grads[0], -1)}; };
      ExpectTwin(
          [&](const Tensors& t) {
            const at::Tensor x = t[0].narrow(2, 1, 3);
            return Differentiable("Rope", {x}, {rotate(x, 1)}, {}, back)[0];
          },
          [&](const Tensors& t) {
            return ops::Rope(t[0].narrow(2, 1, 3), cos, sin, Kernels::kAten);
          },
          {Distinct({3, 9, 5, 2 * half})});
    }
  }
}

// Its backward works in place.
at::Tensor Statistics(const at::Tensor& logits, const at::Tensor& targets) {
  const at::Tensor copy = logits.detach().clone();
  const at::Tensor found = at::full({logits.size(0), 2}, NAN, at::kFloat);
  const SoftmaxStatistics rows{MatrixOf(copy), targets.data_ptr<int64_t>(),
                               found.data_ptr<float>()};
  Start(rows, nullptr);
  return Differentiable("Statistics", {logits}, {found}, {found}, [=](const Backward& in) {
    Start(SoftmaxStatisticsBackward{rows, in.grads[0].data_ptr<float>(), MatrixOf(copy)}, nullptr);
    return Tensors{copy};
  })[0];
}

TEST_P(KernelsTest, SoftmaxStatistics) {
  for (const int classes : {1, 8, 1001, 4104}) {
    // The first and last are no class.
    const at::Tensor targets = (at::arange(5) * (classes + 1)).floor_divide(4) - 1;
    ExpectTwin(
        [&](const Tensors& t) { return Statistics(t[0], targets); },
        [&](const Tensors& t) { return ops::SoftmaxStatistics(t[0], targets, Kernels::kAten); },
        {Distinct({5, classes}) * 3 - 4});
  }
  const auto logsumexp = [](const std::vector<double>& logits) {
    return Statistics(Values(logits).to(GetParam()).view({1, -1}), at::zeros({1}, at::kLong))[0][0]
        .item<double>();
  };
  EXPECT_EQ(logsumexp({-std::numeric_limits<double>::infinity(), 4096, -4096}), 4096);
  EXPECT_TRUE(std::isnan(logsumexp({1, std::nan(""), 2})));
}

INSTANTIATE_TEST_SUITE_P(All, KernelsTest, testing::Values(at::kFloat, at::kBFloat16));

TEST(AdamWKernelTest, FollowsTheTwinAndCanSkip) {
  for (const int count : {1, 301, 2052}) {
    for (const bool skip : {false, true}) {
      // The gradient, the weight and both moments.
      const at::Tensor state = Distinct({4, 1, count}).to(at::kFloat);
      state[3].square_();
      const at::Tensor exact = state.to(at::kDouble);
      const double scale = 0.5;
      ops::AdamWUpdate({1, 0.1, 0.8, 0.75, 1e-3, 0.2, at::scalar_tensor(scale, at::kDouble),
                        at::scalar_tensor(skip, at::kBool)},
                       {{exact[1]}, {exact[0]}, {exact[2]}, {exact[3]}}, Kernels::kAten);
      Start(AdamW{{0.2, 0.25, 2, 1e-3, 0.98, 0.5},
                  &scale,
                  &skip,
                  MatrixOf(state[0]),
                  MatrixOf(state[1]),
                  MatrixOf(state[2]),
                  MatrixOf(state[3])},
            nullptr);
      EXPECT_TRUE(Near(state, exact, 4e-6)) << count;
    }
  }
}

TEST(DrawKernelTest, WritesEachValueAndNoMore) {
  const philox::Request request{7, 1, philox::Distribution::kNormal, 3, 300, 1, {999}, {0}, {999}};
  std::vector<float> values(request.count + 1, -9);
  Start(Draw{request, values.data()}, nullptr);
  for (int64_t i = 0; i < request.count; ++i) ASSERT_EQ(values[i], request.ValueAt(i));
  EXPECT_EQ(values.back(), -9);
}

}  // namespace
}  // namespace tessera::gpu
