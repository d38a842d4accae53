// The part of draw.h that nvcc compiles.
#pragma once

#include <cuda_runtime_api.h>

#include "autograd/philox.h"

namespace tessera::philox {

// `request.count` must be above 0.
cudaError_t LaunchDraw(const Request& request, float* values, cudaStream_t stream);

}  // namespace tessera::philox
