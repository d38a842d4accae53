// Random numbers made on a GPU, with the bits that the CPU gives.
#pragma once

#include <ATen/core/Tensor.h>

#include "autograd/philox.h"

namespace tessera {

// Flat float32 values. The host does not wait for them.
at::Tensor DrawOnGpu(const philox::Request& request, at::Device device);

}  // namespace tessera
