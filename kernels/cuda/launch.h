// The entry point to Tessera's GPU kernels. It can be linked in builds with and without CUDA.
#pragma once

#include "kernels/cuda/kernels.h"

namespace tessera::gpu {

// Queues the kernel on `stream`, a cudaStream_t of the current device. The host does not wait.
// Throws std::runtime_error if the launch fails or the build has no CUDA.
void Launch(const Kernel& kernel, void* stream);

}  // namespace tessera::gpu
