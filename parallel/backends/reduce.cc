#include "parallel/backends/reduce.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <type_traits>

namespace tessera {
namespace {

template <typename Target, typename Source, typename Combine>
void ReduceBlocks(void* target, std::span<const void* const> sources, int64_t count,
                  Combine combine) {
  using Wide = at::opmath_type<Target>;
  constexpr int64_t kBlock = 1024;  // The running results stay in the first-level cache.
  std::array<Wide, kBlock> block;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t size = std::min(kBlock, count - begin);
    const auto* first = static_cast<const Source*>(sources[0]) + begin;
    if (sources.size() == 1) {
      for (int64_t i = 0; i < size; ++i) block[i] = static_cast<Wide>(first[i]);
    } else {
      const auto* second = static_cast<const Source*>(sources[1]) + begin;
      for (int64_t i = 0; i < size; ++i) {
        block[i] = combine(static_cast<Wide>(first[i]), static_cast<Wide>(second[i]));
      }
    }
    for (const void* source : sources.subspan(std::min<size_t>(2, sources.size()))) {
      const auto* next = static_cast<const Source*>(source) + begin;
      for (int64_t i = 0; i < size; ++i) block[i] = combine(block[i], static_cast<Wide>(next[i]));
    }
    auto* out = static_cast<Target*>(target) + begin;
    for (int64_t i = 0; i < size; ++i) out[i] = static_cast<Target>(block[i]);
  }
}

template <typename Target, typename Source>
void ReduceTyped(void* target, std::span<const void* const> sources, int64_t count, ReduceOp op) {
  using Wide = at::opmath_type<Target>;
  if (op == ReduceOp::kSum) {
    ReduceBlocks<Target, Source>(target, sources, count,
                                 [](Wide a, Wide b) { return static_cast<Wide>(a + b); });
    return;
  }
  const bool max = op == ReduceOp::kMax;
  ReduceBlocks<Target, Source>(target, sources, count, [max](Wide a, Wide b) {
    return b != b || (max ? b > a : b < a) ? b : a;  // NOLINT(misc-redundant-expression): NaN.
  });
}

template <typename Source>
void ReduceFrom(void* target, c10::ScalarType target_type, std::span<const void* const> sources,
                int64_t count, ReduceOp op) {
  if constexpr (!std::is_integral_v<Source>) {
    if (target_type == at::kDouble) return ReduceTyped<double, Source>(target, sources, count, op);
    if (target_type == at::kFloat) return ReduceTyped<float, Source>(target, sources, count, op);
  }
  ReduceTyped<Source, Source>(target, sources, count, op);
}

}  // namespace

void ReduceInto(void* target, c10::ScalarType target_type, std::span<const void* const> sources,
                c10::ScalarType source_type, int64_t count, ReduceOp op) {
  AT_DISPATCH_ALL_TYPES_AND3(at::kBFloat16, at::kHalf, at::kBool, source_type, "a reduction", [&] {
    ReduceFrom<scalar_t>(target, target_type, sources, count, op);
  });
}

}  // namespace tessera
