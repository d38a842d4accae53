// The part of launch.h that nvcc compiles. A failure is left in cudaGetLastError.
#pragma once

#include <cuda_runtime_api.h>

#include "autograd/cuda/kernels.h"

namespace tessera::gpu {

void Start(const AdamW& kernel, cudaStream_t stream);
void Start(const Draw& kernel, cudaStream_t stream);
void Start(const Gate& kernel, cudaStream_t stream);
void Start(const GateBackward& kernel, cudaStream_t stream);
void Start(const Rope& kernel, cudaStream_t stream);
void Start(const SoftmaxStatistics& kernel, cudaStream_t stream);
void Start(const SoftmaxStatisticsBackward& kernel, cudaStream_t stream);

}  // namespace tessera::gpu
