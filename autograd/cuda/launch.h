// The way from any build to our GPU kernels.
#pragma once

#include <c10/core/Device.h>

#include "autograd/cuda/kernels.h"

namespace tessera::gpu {

// Queues it on the device's current stream. The host does not wait.
void Launch(const Kernel& kernel, c10::Device device);

}  // namespace tessera::gpu
