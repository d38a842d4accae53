// Holds the ops of linear attention to their references, in whichever form the calling rank's
// device chooses.
#pragma once

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <tuple>

#include "autograd/ops/convolution.h"
#include "autograd/ops/delta_rule.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace tessera {

struct DeltaRuleCase {
  // Queries, keys, values, log(-log decay), beta's logit and the state. In each head, the decays
  // range from near 0 to near 1.
  Tensors Values() const {
    return {Distinct({2, length, key_heads, key_dim}),
            Distinct({2, length, key_heads, key_dim}, 1),
            Distinct({2, length, heads, value_dim}, 2),
            Distinct({2, length, heads}, 3) * 3 - 5,
            Distinct({2, length, heads}, 4) * 2,
            Distinct({2, heads, key_dim, value_dim}, 5) / 4};
  }

  // The output and the last state, as one vector. In the first sample, documents start on a chunk's
  // last token and on the next chunk's first.
  static at::Tensor Run(const Tensors& x, Kernels kernels) {
    const at::ScalarType wide = at::toOpMathType(x[0].scalar_type());
    const at::Tensor token =
        at::arange(x[3].size(0) * x[3].size(1), Here(at::kLong)).view({x[3].size(0), -1, 1});
    const at::Tensor starts = token.eq(20) | token.eq(63) | token.eq(64);
    const auto [output, state] = ops::GatedDeltaRule(
        {x[0], x[1], x[2], x[3].to(wide).exp().neg().masked_fill(starts, -INFINITY),
         x[4].to(wide).sigmoid(), x[5].to(wide)},
        kernels);
    return at::cat({output.flatten(), state.flatten().to(output.dtype())});
  }

  int64_t length;
  int64_t key_heads;
  int64_t heads;
  int64_t key_dim;
  int64_t value_dim;
};

inline constexpr auto kDeltaRuleCases = std::to_array<DeltaRuleCase>({{1, 1, 1, 3, 2},
                                                                      {13, 2, 6, 5, 7},
                                                                      {64, 1, 1, 32, 16},
                                                                      {66, 1, 2, 136, 8},
                                                                      {203, 2, 4, 70, 37}});

inline void ExpectDeltaRuleIn(at::ScalarType dtype) {
  for (const DeltaRuleCase& test : kDeltaRuleCases) {
    ExpectReferenceIn(dtype, DeltaRuleCase::Run, test.Values());
  }
}

// The input is a view of some channels, as a fused matmul's result is.
inline void ExpectConvolutionIn(at::ScalarType dtype) {
  for (const auto& [length, channels, taps] :
       {std::tuple{2, 5, 4}, {150, 24, 4}, {67, 37, 7}, {9, 8, 1}}) {
    const at::Tensor packed = at::arange(2 * length, Here(at::kLong)).view({2, -1}) % 31 % 29;
    for (const at::Tensor& positions : {at::Tensor(), packed}) {
      const auto convolve = [&](const Tensors& x, Kernels kernels) {
        return ops::CausalConvolution(x[0].narrow(2, 8, channels), x[1], positions, kernels);
      };
      ExpectReferenceIn(dtype, convolve,
                        {Distinct({2, length, channels + 8}), Distinct({channels, taps}, 1)});
    }
  }
}

}  // namespace tessera
