#include "autograd/ops/forms.h"

#include <ATen/Context.h>

#include <array>
#include <atomic>
#include <utility>

#include "autograd/ops/gpu.h"
#include "autograd/ops/launch.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/gemm.h"

namespace tessera::ops {
namespace {

// The properties of an operand and of its real or simulated device.
struct OperandTraits {
  explicit OperandTraits(const Operand& operand)
      : gpu(Gpu::Of(operand.device)),
        is_cpu(IsCpu(operand.device)),
        capability(CapabilityOf(operand.device)),
        is_bfloat16(operand.dtype == at::kBFloat16),
        is_float(operand.dtype == at::kFloat),
        is_byte(operand.dtype == at::kByte),
        width(operand.width) {}

  const Gpu* gpu;  // Null for a CPU, and in a simulation.
  bool is_cpu;
  int capability;
  bool is_bfloat16;
  bool is_float;
  bool is_byte;
  int64_t width;
};

bool Anywhere(const OperandTraits& /*x*/) { return true; }
bool OnCpu(const OperandTraits& x) { return x.is_cpu && (x.is_float || x.is_bfloat16); }
// Our kernels are compiled for sm_80 and later.
bool OnGpu(const OperandTraits& x) { return x.capability >= 80 && (x.is_float || x.is_bfloat16); }
bool OnTensorCores(const OperandTraits& x) { return OnGpu(x) && x.is_bfloat16; }
bool HasWholePacks(const OperandTraits& x) { return x.width % gpu::kPackSize == 0; }

// On other GPUs FlashAttention-2 is as fast. cuDNN's backward has no deterministic mode. Before
// 9.15.1 it reads out of bounds at lengths that are not multiples of 128, so PyTorch avoids it too.
bool FitsCudnn(const OperandTraits& x) {
  return OnTensorCores(x) && (x.capability / 10 == 9 || x.capability / 10 == 10) &&
         x.width <= 128 && !at::globalContext().deterministicAlgorithms() &&
         (x.gpu == nullptr || x.gpu->CudnnVersion() >= 91501);
}
bool FitsFlash(const OperandTraits& x) { return OnTensorCores(x) && x.width <= 256; }
bool FitsMemoryEfficient(const OperandTraits& x) {
  return OnTensorCores(x) || (x.capability > 0 && x.is_float);
}

struct Entry {
  Op op;
  Form form;
  bool (*serves)(const OperandTraits&);
};

using enum Op;
using enum Form;

constexpr auto kTable = std::to_array<Entry>({
    {kAttention, kCpuKernel, OnCpu},
    {kAttention, kCudnn, FitsCudnn},
    {kAttention, kFlash, FitsFlash},
    {kAttention, kMemoryEfficient, FitsMemoryEfficient},
    {kLocalAttention, kCpuKernel, OnCpu},
    {kLocalAttention, kFlash, FitsFlash},
    {kLocalAttention, kMemoryEfficient, FitsMemoryEfficient},
    {kLineAttention, kCpuKernel, OnCpu},
    {kLineAttention, kGpuKernel,
     [](const OperandTraits& x) {
       return OnTensorCores(x) && HasWholePacks(x) && x.width <= gpu::kTile;
     }},
    {kLineAttention, kChunked, Anywhere},
    {kDeltaRule, kCpuKernel, OnCpu},
    {kDeltaRule, kGpuKernel,
     [](const OperandTraits& x) { return OnGpu(x) && x.width <= gpu::kMaxScannedKey; }},
    {kDeltaRule, kChunked, Anywhere},
    {kConvolution, kCpuKernel, OnCpu},
    {kConvolution, kGpuKernel, OnGpu},
    // On an Intel processor with bfloat16 instructions, such as AMX, only ATen uses them.
    {kMatmul, kCpuKernel,
     [](const OperandTraits& x) {
       return OnCpu(x) && (x.is_float || !kernels::HasBFloat16Instructions() ||
                           kernels::GemmUsesBFloat16Instructions());
     }},
    {kMatmul, kCublas, OnTensorCores},
    // On other GPUs libtorch's grouped matmul syncs with the host and loops over the groups.
    {kGroupedMatmul, kCutlass,
     [](const OperandTraits& x) {
       return OnTensorCores(x) && HasWholePacks(x) && (x.capability == 90 || x.capability == 100);
     }},
    {kFp8Matmul, kCublas, [](const OperandTraits& x) { return OnGpu(x) && x.capability >= 89; }},
    {kFp8Matmul, kScaledMm, OnCpu},
    {kFp8Cast, kGpuKernel, OnGpu},
    {kNorm, kCpuKernel, OnCpu},
    {kNorm, kGpuKernel,
     [](const OperandTraits& x) {
       return OnGpu(x) && HasWholePacks(x) && x.width <= gpu::kMaxNormWidth;
     }},
    {kGate, kCpuKernel, OnCpu},
    {kGate, kGpuKernel, OnGpu},
    {kRope, kCpuKernel, OnCpu},
    {kRope, kGpuKernel, OnGpu},
    {kNormRope, kCpuKernel, OnCpu},
    {kNormRope, kGpuKernel,
     [](const OperandTraits& x) {
       return OnGpu(x) && x.width % (int64_t{2} * gpu::kPackSize) == 0 &&
              x.width <= gpu::kMaxNormedHead;
     }},
    {kCrossEntropy, kCpuKernel, OnCpu},
    {kCrossEntropy, kGpuKernel, OnGpu},
    {kEmbedding, kCpuKernel, OnCpu},
    {kEmbedding, kGpuKernel, OnGpu},
    {kGradientSum, kCpuKernel, OnCpu},
    {kGradientSum, kGpuKernel, OnGpu},
    {kTranspose, kCpuKernel, OnCpu},
    {kTranspose, kGpuKernel,
     [](const OperandTraits& x) { return OnGpu(x) || (x.capability >= 80 && x.is_byte); }},
    {kRouting, kGpuKernel, OnGpu},
    {kPermutation, kGpuKernel, OnGpu},
    {kAdamW, kCpuKernel, [](const OperandTraits& x) { return OnCpu(x) && x.is_float; }},
    {kAdamW, kGpuKernel, [](const OperandTraits& x) { return OnGpu(x) && x.is_float; }},
    {kMuon, kGpuKernel, [](const OperandTraits& x) { return OnGpu(x) && x.is_float; }},
    {kRandom, kGpuKernel, [](const OperandTraits& x) { return OnGpu(x) && x.is_float; }},
});

std::array<std::atomic<uint32_t>, kOpCount> withdrawn;  // A bit for each form.
thread_local std::array<std::optional<Form>, kOpCount> forced;

size_t IndexOf(Op op) { return static_cast<size_t>(op); }
uint32_t BitOf(Form form) { return 1U << static_cast<int>(form); }

}  // namespace

std::string_view NameOf(Op op) {
  constexpr std::array<std::string_view, kOpCount> kNames = {"causal attention",
                                                             "attention in documents or windows",
                                                             "axial attention",
                                                             "the delta rule",
                                                             "short convolutions",
                                                             "matmuls",
                                                             "grouped matmuls",
                                                             "fp8 matmuls",
                                                             "fp8 casts",
                                                             "norms",
                                                             "gates",
                                                             "RoPE",
                                                             "QK-norm with RoPE",
                                                             "cross-entropy",
                                                             "embeddings",
                                                             "gradient sums",
                                                             "transposes",
                                                             "routing",
                                                             "token permutation",
                                                             "AdamW",
                                                             "Muon",
                                                             "random numbers"};
  return kNames.at(IndexOf(op));
}

std::string_view NameOf(Form form) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"plain ATen", "our CPU kernels", "our GPU kernels", "ATen in chunks", "ATen's scaled matmul",
       "cuBLAS", "CUTLASS", "cuDNN", "FlashAttention-2", "memory-efficient attention"});
  return kNames.at(static_cast<size_t>(form));
}

std::vector<Form> FormsOf(Op op, const Operand& operand) {
  const OperandTraits traits(operand);
  std::vector<Form> forms;
  for (const Entry& entry : kTable) {
    if (entry.op == op && entry.serves(traits)) forms.push_back(entry.form);
  }
  forms.push_back(kReference);
  return forms;
}

Form Choose(Op op, Kernels kernels, const Operand& operand, Form unfit) {
  if (kernels == Kernels::kAten) return kReference;
  const OperandTraits traits(operand);
  const std::optional<Form> only = forced[IndexOf(op)];
  const uint32_t barred = (only ? ~BitOf(*only) : withdrawn[IndexOf(op)].load()) | BitOf(unfit);
  for (const Entry& entry : kTable) {
    if (entry.op == op && (barred & BitOf(entry.form)) == 0 && entry.serves(traits)) {
      return entry.form;
    }
  }
  return kReference;
}

Form Choose(Op op, Kernels kernels, const at::Tensor& x) {
  if (x.numel() == 0) return kReference;
  return Choose(op, kernels, {x.device(), x.scalar_type(), x.dim() > 0 ? x.size(-1) : 1});
}

void Withdraw(Op op, Form form) { withdrawn[IndexOf(op)] |= BitOf(form); }

void RestoreForms() {
  for (std::atomic<uint32_t>& forms : withdrawn) forms = 0;
}

ForcedForm::ForcedForm(Op op, Form form)
    : op_(op), outer_(std::exchange(forced[IndexOf(op)], form)) {}

ForcedForm::~ForcedForm() { forced[IndexOf(op_)] = outer_; }

}  // namespace tessera::ops
