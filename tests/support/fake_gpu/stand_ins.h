// The fake GPU's replacements for CUDA kernels and CUDA-only libtorch calls.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/cuda/kernels.h"

namespace tessera::fake_gpu {

// Runs the kernel's own source, under emulator.h.
void Emulate(const gpu::Kernel& kernel);

// For a libtorch op that only CUDA has, or that has stricter rules on CUDA, StandInFor returns a
// function that enforces the checks in libtorch's source and computes on the CPU. It returns null
// for any other op.
using StandIn = void (*)(const c10::OperatorHandle&, torch::jit::Stack*);
StandIn StandInFor(const c10::OperatorHandle& op);

}  // namespace tessera::fake_gpu
