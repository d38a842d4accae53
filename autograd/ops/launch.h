// How ops start their kernels, and the one place where the planner steps in.
//
//   Launch(gpu::Rope{...}, {x, y});                  // One of our CUDA kernels.
//   Launch({x, y}, {}, [&] { kernels::Rope(...); });  // A CPU kernel.
//
// `plan` runs the real code on meta tensors, under a Simulation. A launch on those runs nothing,
// and is charged for its cost and for the bytes of the tensors that it touches.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/kernels.h"

namespace tessera {

// The work of one kernel.
struct Cost {
  // Each has its own share of a device's peak.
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
};

// The planner's categories of memory.
enum class MemoryUse : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kBuffers };

namespace ops {

// The tensors that a kernel reads or writes, each listed as often as it is passed over. All but
// the first may be undefined.
using Touched = std::initializer_list<at::Tensor>;

// Queues the kernel on the current stream of the tensors' device.
void Launch(const gpu::Kernel& kernel, Touched touched, const Cost& cost = {});

// For a further kernel that the previous Launch has queued. Returns whether it was simulated.
bool Charge(Touched touched, Cost cost = {});

// Calls `run`, which does the arithmetic on tensors that are already allocated.
template <typename Run>
void Launch(Touched touched, const Cost& cost, const Run& run) {
  if (!Charge(touched, cost)) run();
}

// What a pass over `x` touches, which for an expanded tensor is less than its size.
double BytesOf(const at::Tensor& x);

// Says what the memory behind `x` holds. Memory without a tag holds activations.
void TagMemory(const at::Tensor& x, MemoryUse use);

// Whether `x` stands for a real tensor in a plan, and so has no values.
bool IsSimulated(const at::Tensor& x);

// Has a plan list a guess that it makes in place of reading values.
void NoteAssumption(const char* sentence);

}  // namespace ops
}  // namespace tessera
