// Chooses an op's implementation, called its "form". Each op has a reference in plain ATen, and
// faster forms for some devices, dtypes and widths. One table in forms.cc lists them, best first.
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
  kDeltaRule,
  kConvolution,
  kMatmul,
  kGroupedMatmul,
  kFp8Matmul,
  kFp8Cast,
  kNorm,
  kGate,
  kRope,
  kNormRope,
  kCrossEntropy,
  kEmbedding,
  kGradientSum,
  kTranspose,
  kRouting,
  kPermutation,
  kAdamW,
  kMuon,
  kRandom,
};
inline constexpr int kOpCount = static_cast<int>(Op::kRandom) + 1;

enum class Form : uint8_t {
  kReference,
  kCpuKernel,
  kGpuKernel,
  kChunked,  // ATen, on a few lines of a grid or on chunks of a sequence.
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

// The properties of an op's input that decide which forms support it.
struct Operand {
  at::Device device;
  at::ScalarType dtype;
  int64_t width;  // Of an attention head, a norm or a weight's row. Most ops take any width.
};

// An op that a module runs, with the sizes at which a job checks it before the first step.
struct OpUse {
  auto operator<=>(const OpUse&) const = default;

  Op op;
  int64_t width = 0;  // 0 where it does not matter.
  int64_t heads = 0;  // The attention heads on this rank.
};

// Returns the forms that support `operand`, best first, including withdrawn forms. The last is the
// reference.
std::vector<Form> FormsOf(Op op, const Operand& operand);

// Returns the first of FormsOf that is neither withdrawn nor `unfit`, a form that the caller's
// other arguments rule out. Kernels::kAten always gets the reference.
Form Choose(Op op, Kernels kernels, const Operand& operand, Form unfit = Form::kReference);
// The same for the tensor `x`, whose width is its last dim. An empty tensor gets the reference.
Form Choose(Op op, Kernels kernels, const at::Tensor& x);

// Withdraw disables a form that has failed, for the whole process. RestoreForms enables all forms
// again. Both are thread-safe.
void Withdraw(Op op, Form form);
void RestoreForms();

// A guard under which, on the calling thread and with Kernels::kFast, `op` uses `form` for the
// operands that it supports, and the reference for all others.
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
