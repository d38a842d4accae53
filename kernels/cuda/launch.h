// The way from any build to our GPU kernels.
#pragma once

#include "kernels/cuda/kernels.h"

namespace tessera::gpu {

// Queues the kernel on a cudaStream_t of the current device. The host does not wait. It throws
// std::runtime_error if the launch is refused.
void Launch(const Kernel& kernel, void* stream);

}  // namespace tessera::gpu
