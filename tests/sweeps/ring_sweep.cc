// Ring attention gives the results and gradients of attention over the whole sequence.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <string>
#include <tuple>

#include "autograd/differentiable.h"
#include "autograd/ring_attention.h"
#include "tests/support/platform.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

struct RingCase {
  int ranks;
  int64_t length;
  int64_t window;
  bool is_packed;
  int64_t kv_heads;
};

// Documents of 1 to 59 tokens, at other places in each of two samples.
at::Tensor PackedPositions(int64_t length) {
  const at::Tensor positions = at::zeros({2, length}, at::kLong);
  for (int64_t sample = 0, size = 40; sample < 2; ++sample) {
    for (int64_t begin = 0; begin < length; begin += size) {
      size = size * 7 % 59 + 1;
      const at::Tensor document = positions[sample].slice(0, begin, begin + size);
      document.copy_(at::arange(document.numel()));
    }
  }
  return positions;
}

void ExpectAsWholeAttention(World& world, const RingCase& test, at::ScalarType dtype) {
  const auto [ranks, length, window, is_packed, kv_heads] = test;
  const ContextGroups groups{.ring = world.Everyone()};
  const std::vector<Range> parts = groups.RingParts(length);
  const Range own = parts[world.rank()];
  const ops::Documents documents{is_packed ? PackedPositions(length) : at::Tensor()};
  const auto rounded = [&](at::IntArrayRef shape, int seed) {
    return Distinct(shape, seed).cpu().to(dtype).to(at::kDouble).requires_grad_();
  };
  const Tensors whole = {rounded({2, length, 6, 16}, 1), rounded({2, length, kv_heads, 16}, 2),
                         rounded({2, length, kv_heads, 8}, 3), rounded({6}, 4)};
  const at::Tensor dy = rounded({2, length, 6, 8}, 5).detach();
  const at::Tensor y = ops::CausalAttention(whole[0], whole[1], whole[2], Kernels::kAten,
                                            ops::Visibility::Of(documents, length, window, whole[0],
                                                                16, Kernels::kAten),
                                            {.sinks = whole[3]})
                           .output;
  const Tensors wanted = Joined(torch::autograd::grad({y}, whole, {dy}), {y});

  const auto part = [&](const at::Tensor& x) {
    return x.dim() == 1 ? x.detach() : x.detach().slice(1, own.begin, own.end);
  };
  Tensors x;
  for (const at::Tensor& one : whole)
    x.push_back(part(one).to(Here(dtype), false, true).requires_grad_());
  const BackwardOnThisThread on_this_thread;
  const at::Tensor output = RingAttention(
      x[0], x[1], x[2], groups.ring, parts, Kernels::kFast,
      RingVisibility(documents, own, window, x[0], 16, Kernels::kFast), {.sinks = x[3]});
  Tensors actual = Joined(torch::autograd::grad({output}, x, {part(dy).to(Here(dtype))}), {output});
  for (at::Tensor& one : actual) one = one.detach().cpu().to(at::kDouble);
  groups.ring.AllReduce(actual[3]);
  // In roundings of the dtype, beside the largest value.
  const double narrow = dtype == at::kFloat ? 1.2e-7 : 1e-3;
  const double rounding = dtype == at::kDouble ? 1e-15 : narrow;
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_TRUE(
        Near(actual[i], part(wanted[i]), 20 * rounding * wanted[i].abs().max().item<double>()))
        << "Tensor " << i << " in " << dtype << " on " << ranks << " ranks, with " << length
        << " tokens and a window of " << window << (is_packed ? ", packed" : "");
  }
}

class RingAttentionTest : public testing::TestWithParam<Platform> {};

TEST_P(RingAttentionTest, EqualsAttentionOverTheWholeSequenceInEveryDtype) {
  for (const RingCase& test : {RingCase{2, 151, 151, false, 3},
                               {3, 100, 100, true, 2},
                               {4, 130, 45, false, 1},
                               {5, 83, 21, true, 6},
                               {2, 90, 7, true, 2},
                               {4, 5, 5, false, 2}}) {
    if (test.ranks > GetParam().max_ranks) continue;
    GetParam().Run(test.ranks, [&](World& world) {
      for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16}) {
        ExpectAsWholeAttention(world, test, dtype);
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Platforms, RingAttentionTest, testing::ValuesIn(Platforms()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tessera
