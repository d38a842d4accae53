// What does a GPU's own work on the fake one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/cuda/kernels.h"

namespace tessera::fake_gpu {

// Runs the kernel's own source, under emulator.h.
void Emulate(const gpu::Kernel& kernel);

// For one of the libtorch calls that only CUDA has, or for which it has rules of its own, a
// function that enforces the rules of libtorch's source and computes on the CPU. Null for any
// other.
using StandIn = void (*)(const c10::OperatorHandle&, torch::jit::Stack*);
StandIn StandInFor(const c10::OperatorHandle& op);

}  // namespace tessera::fake_gpu
