// Measures our CPU matmul on one core, beside other libraries' and the core's peak.
//
//   tools/bazel run //tools/bench:matmul -- [ROUNDS [TABLE]]
//
// OpenBLAS takes part if libopenblas.so.0 is on the library path.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "autograd/ops/matmul.h"
#include "tests/support/ranks.h"
#include "tools/bench/turns.h"

namespace tessera {
namespace {

constexpr double kFlopsOfATurn = 2e10;

using Matmul = std::function<void(const at::Tensor& a, const at::Tensor& b, at::Tensor c)>;

// The FLOPs of a turn, as independent multiply-adds of zeros in the widest registers.
void MultiplyInRegisters(bool in_bfloat16) {
  const bool is_wide = __builtin_cpu_supports("avx512f");
  const bool has_pairs = in_bfloat16 && __builtin_cpu_supports("avx512bf16");
  auto left = static_cast<int64_t>(kFlopsOfATurn / 14 / (is_wide ? 32 : 16) / (has_pairs ? 2 : 1));
#define TESSERA_LOOP(instruction, registers)                                                     \
  asm volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction              \
               " %%" registers "14, %%" registers "15, %%" registers "\\i\n.endr\ndec %0\njg 1b" \
               : "+r"(left)                                                                      \
               :                                                                                 \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",   \
                 "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
  if (has_pairs) {  // NOLINT(bugprone-branch-clone): the check ignores the assembly's text.
    TESSERA_LOOP("vdpbf16ps", "zmm");
  } else if (is_wide) {
    TESSERA_LOOP("vfmadd231ps", "zmm");
  } else {
    TESSERA_LOOP("vfmadd231ps", "ymm");
  }
#undef TESSERA_LOOP
}

// libtorch takes float32 matmuls to oneDNN, in place of MKL, only where it may round to bfloat16.
// Without AMX oneDNN does not do so.
Matmul ByLibtorch(at::Float32Precision precision) {
  return [precision](const at::Tensor& a, const at::Tensor& b, at::Tensor c) {
    at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL,
                                            precision);
    at::mm_out(c, a, b);
  };
}

Matmul ByOpenBlas() {
  void* const library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_DEEPBIND);
  if (library == nullptr) return nullptr;
  reinterpret_cast<void (*)(int)>(dlsym(library, "openblas_set_num_threads"))(1);
  using Sgemm =
      void(int, int, int, int, int, int, float, void*, int, void*, int, float, void*, int);
  auto* const sgemm = reinterpret_cast<Sgemm*>(dlsym(library, "cblas_sgemm"));
  return [sgemm](const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
    constexpr int kRowMajor = 101;
    const auto order = [](const at::Tensor& x) { return x.stride(1) == 1 ? 111 : 112; };
    const auto lead = [](const at::Tensor& x) {
      return static_cast<int>(x.stride(0) * x.stride(1));
    };
    const auto size = [](const at::Tensor& x, int dim) { return static_cast<int>(x.size(dim)); };
    sgemm(kRowMajor, order(a), order(b), size(c, 0), size(c, 1), size(a, 1), 1, a.data_ptr(),
          lead(a), b.data_ptr(), lead(b), 0, c.data_ptr(), lead(c));
  };
}

// A turn repeats the three matmuls of a linear layer.
void Report(int rounds, at::ScalarType dtype, std::vector<std::pair<std::string, Matmul>> sides) {
  std::erase_if(sides, [](const auto& side) { return !side.second; });
  sides.emplace(sides.begin(), "Tessera", [](const auto& a, const auto& b, const auto& c) {
    ops::Multiply(c, {{a, b}}, Kernels::kFast);
  });
  absl::PrintF("\n| Tokens, inputs, outputs | Peak in %s, GFLOP/s |",
               c10::getDtypeNames(dtype).first);
  for (const auto& [name, matmul] : sides) absl::PrintF(" %s |", name);
  absl::PrintF("\n| --- | --- |");
  for (size_t i = 0; i < sides.size(); ++i) absl::PrintF(" --- |");
  RunOnRanks(1, kUnchecked, [&](World& world) {
    at::set_num_threads(1);
    for (const auto [tokens, in, out] : {std::array<int64_t, 3>{512, 256, 1536},
                                         {512, 768, 4096},
                                         {512, 768, 32000},
                                         {2048, 2048, 2048},
                                         {16384, 128, 512},
                                         {64, 2048, 1024}}) {
      const at::Tensor x = at::randn({tokens, in}, dtype);
      const at::Tensor weight = at::randn({out, in}, dtype);
      const at::Tensor dy = at::randn({tokens, out}, dtype);
      const auto flops = static_cast<double>(6 * tokens * in * out);
      const auto count = static_cast<int>(std::ceil(kFlopsOfATurn / flops));
      std::vector<Step> turns = {[&] { MultiplyInRegisters(dtype == at::kBFloat16); }};
      for (const auto& side : sides) {
        turns.emplace_back([&, &matmul = side.second] {
          for (int i = 0; i < count; ++i) {
            for (const auto& [a, b] : ops::Terms{{x, weight.t()}, {dy, weight}, {dy.t(), x}}) {
              matmul(a, b, at::empty({a.size(0), b.size(1)}, dtype));
            }
          }
        });
      }
      const at::Tensor ms = TakeTurns(world, turns, rounds);
      absl::PrintF("\n| %d, %d, %d | %.0f |", tokens, in, out, kFlopsOfATurn / 1e6 / Median(ms[0]));
      for (int64_t i = 1; i < ms.size(0); ++i) {
        absl::PrintF(" %.2f |", Median(ms[0] / ms[i]) * count * flops / kFlopsOfATurn);
      }
    }
  });
  absl::PrintF("\n");
}

void ReportFloat32(int rounds) {
  Report(rounds, at::kFloat,
         {{"oneDNN", ByLibtorch(at::Float32Precision::BF16)},
          {"OpenBLAS", ByOpenBlas()},
          {"MKL", ByLibtorch(at::Float32Precision::IEEE)}});
}

void ReportBFloat16(int rounds) {
  Report(rounds, at::kBFloat16, {{"oneDNN", ByLibtorch(at::Float32Precision::IEEE)}});
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  return tessera::PrintTables(
      {argv, static_cast<size_t>(argc)},
      {{"float32", tessera::ReportFloat32}, {"bfloat16", tessera::ReportBFloat16}});
}
