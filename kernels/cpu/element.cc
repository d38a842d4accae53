#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/element.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

namespace tessera::kernels::HWY_NAMESPACE {
namespace {

// Among the Highway targets that we build, Intel processors with AVX512-BF16 get AVX3.
bool MultipliesBFloat16() { return HWY_TARGET <= HWY_AVX3 && __builtin_cpu_supports("avx512bf16"); }

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(MultipliesBFloat16);

bool HasBFloat16Instructions() { return HWY_DYNAMIC_DISPATCH(MultipliesBFloat16)(); }

}  // namespace tessera::kernels
#endif
