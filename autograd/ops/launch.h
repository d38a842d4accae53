// How ops launch their kernels, and the one place where the planner intercepts them.
//
//   Launch(gpu::Rope{...}, {x, y});                  // One of our CUDA kernels.
//   Launch({x, y}, {}, [&] { kernels::Rope(...); });  // A CPU kernel.
//
// The `plan` command runs the real code on meta tensors, under a Simulation. A launch on meta
// tensors runs nothing, and is charged for its Cost and for the bytes of the tensors it touches.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "kernels/cuda/kernels.h"

namespace tessera {

// The work of one kernel.
struct Cost {
  // Each kind reaches its own fraction of the device's peak rate.
  enum class Kind : uint8_t {
    kPass,
    kMatmul,
    kGroupedMatmul,
    kAttention,  // On a CPU, or by the memory-efficient back end.
    kCudnnAttention,
    kFlashAttention,
    kLineAttention,
  };

  Kind kind = Kind::kPass;
  double flops = 0;
  at::ScalarType dtype = at::kFloat;  // Of a matmul's operands.
  double bytes = 0;                   // Read and written, beyond the touched tensors.
  std::string_view name = "other";    // For the planner's list of passes. It must outlive the plan.
};

// The planner's categories of memory.
enum class MemoryUse : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kBuffers, kHost };

namespace ops {

// The tensors that a kernel reads or writes, each listed once per pass over its memory. All but the
// first may be undefined.
using Touched = std::initializer_list<at::Tensor>;

// The name of the kernel's type, such as "Norm".
std::string_view NameOf(const gpu::Kernel& kernel);

// Queues the kernel on the current stream of the tensors' device.
void Launch(const gpu::Kernel& kernel, Touched touched, Cost cost = {});

// Charges the planner for a kernel without launching it, such as a second kernel that the previous
// Launch queued. Returns whether the tensors are simulated.
bool Charge(Touched touched, Cost cost = {});

// Calls `run`, which computes on tensors that are already allocated. A simulation skips it.
template <typename Run>
void Launch(Touched touched, const Cost& cost, const Run& run) {
  if (!Charge(touched, cost)) run();
}

// The bytes that one pass over `x` touches, which for an expanded tensor is less than its size.
double BytesOf(const at::Tensor& x);

// Tells the planner what the storage of `x` is used for. Untagged memory counts as activations.
void TagMemory(const at::Tensor& x, MemoryUse use);

// Whether `x` is a meta tensor in the planner's simulation, and so has no values.
bool IsSimulated(const at::Tensor& x);

// Adds an assumption to the planner's report, where code has to guess values that it cannot read.
void NoteAssumption(const char* sentence);

}  // namespace ops
}  // namespace tessera
