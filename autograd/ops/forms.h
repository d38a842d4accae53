// Which implementation, or form, an op takes. Each op has a reference in plain ATen, and faster
// forms for some devices, dtypes and widths. One table lists them, best first.
//
//   if (Choose(Op::kGate, kernels, gate) == Form::kReference) return gate.sigmoid() * values;
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace tessera {

enum class Kernels : uint8_t {
  kFast,  // The best form for the device and dtype.
  kAten,  // The reference.
};

namespace ops {

enum class Op : uint8_t {
  kAttention,
  kLocalAttention,  // Within packed documents or a sliding window.
  kLineAttention,
  kMatmul,
  kGroupedMatmul,
  kFp8Matmul,
  kFp8Cast,
  kNorm,
  kGate,
  kRope,
  kCrossEntropy,
  kEmbedding,
  kGradientSum,
  kTranspose,
  kRouting,
  kPermutation,
  kAdamW,
  kRandom,
};
inline constexpr int kOpCount = static_cast<int>(Op::kRandom) + 1;

enum class Form : uint8_t {
  kReference,
  kCpuKernel,
  kGpuKernel,
  kChunked,  // ATen, on a few lines at a time.
  kScaledMm,
  // libtorch's calls that exist only for CUDA.
  kCublas,
  kCutlass,
  kCudnn,
  kFlash,
  kMemoryEfficient,
};

std::string_view NameOf(Op op);
std::string_view NameOf(Form form);

// All that decides which forms can serve.
struct Operand {
  at::Device device;
  at::ScalarType dtype;
  int64_t width;  // Of a head, a norm or a weight's row. Most ops take any.
};

// An op that a module runs.
struct OpUse {
  auto operator<=>(const OpUse&) const = default;

  Op op;
  int64_t width = 0;  // 0 where it does not matter.
  int64_t heads = 0;  // Of attention, on this rank.
};

// Best first, with the withdrawn ones. The last is the reference.
std::vector<Form> FormsOf(Op op, const Operand& operand);

// The first of those that is neither withdrawn nor `unfit` for the caller's other arguments.
Form Choose(Op op, Kernels kernels, const Operand& operand, Form unfit = Form::kReference);
// For operands like `x`, whose width is its last dim. An empty one takes the reference.
Form Choose(Op op, Kernels kernels, const at::Tensor& x);

// Takes a form that has failed out of use in the whole process, and puts all back.
void Withdraw(Op op, Form form);
void RestoreForms();

// While one lives, the calling thread's fast `op` takes this form wherever that can serve, and
// otherwise the reference.
class ForcedForm {
 public:
  ForcedForm(Op op, Form form);
  ForcedForm(const ForcedForm&) = delete;
  ForcedForm& operator=(const ForcedForm&) = delete;
  ~ForcedForm();

 private:
  Op op_;
  std::optional<Form> outer_;
};

}  // namespace ops
}  // namespace tessera
